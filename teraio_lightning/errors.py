"""The errors that teraio raises. `BudgetError` is in memory/budget.py, since it needs PyTorch."""


class TeraIOError(RuntimeError):
    """Base class of them all."""


class ConfigError(TeraIOError, ValueError):
    """An option, a directory or a stored file cannot be used."""


class OffloadError(TeraIOError):
    """A transfer to or from an offload tier failed."""
