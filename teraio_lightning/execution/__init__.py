"""Launches kernels, records steps, and follows plans."""
