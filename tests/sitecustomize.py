"""Loaded by the processes that tests start. They spend most of their time importing PyTorch and Lightning."""

import atexit
import gc

gc.set_threshold(200_000)
atexit.register(gc.freeze)  # or the interpreter collects all of it before it exits
