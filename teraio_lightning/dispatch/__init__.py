"""Where PyTorch calls teraio: the dispatch mode, and the guards on what bypasses it."""
