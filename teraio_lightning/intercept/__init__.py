"""Everything that teraio changes in PyTorch and Python to see what the gate cannot."""
