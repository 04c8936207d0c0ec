"""Reorders the optimizer's update, so that its state passes through memory once and early."""
