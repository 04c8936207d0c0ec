"""Offloads any PyTorch code, by finding its modules, optimizers and steps as it runs."""
