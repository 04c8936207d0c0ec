"""Holds the memory budget. It is correct without a plan, which only starts the same transfers earlier."""
