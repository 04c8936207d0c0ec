"""Facts about operators, which depend on no training run."""
