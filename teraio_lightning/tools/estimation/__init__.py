"""Traces and plans a training step for hardware that is not there."""
