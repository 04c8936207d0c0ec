"""The progress bar of the slow commands."""

from __future__ import annotations

from typing import Any

from tqdm import tqdm


def progress_bar(title: str, total: float) -> Any:
    """On standard error if that is a terminal, and gone afterwards."""
    shape = "{desc}: {percentage:3.0f}% |{bar}| {elapsed}"
    return tqdm(desc=title, total=total, leave=False, disable=None, bar_format=shape)
