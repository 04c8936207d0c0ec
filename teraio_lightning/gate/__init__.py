"""The gate: a C++ kernel under every PyTorch operator, on every thread.

It keeps the records of storages, follows the plan's table, and wakes Python only when there is something to
do. Read the C++ in this order: shared.h, kernel.h, call.h, registry.h, threads.h, collector.h.
"""
