"""Lets a script's command line choose among its experiments."""

import sys
from collections.abc import Callable


def chosen(*experiments: Callable[[], None]) -> list[Callable[[], None]]:
    """Those that the arguments name, or else all."""
    by_name = {experiment.__name__: experiment for experiment in experiments}
    if unknown := set(sys.argv[1:]) - set(by_name):
        sys.exit(f"Unknown experiment {unknown.pop()!r}. Choose from {', '.join(by_name)}.")
    return [by_name[name] for name in sys.argv[1:] or by_name]
