"""Says whether a run's results are stock's. Two runs that both end in NaN agree on nothing."""

from __future__ import annotations

from typing import Any

import numpy as np

NOT_FINITE, DIFFERS = "NOT FINITE", "DIFFERS"


def agreement(result: dict[str, Any], stock: dict[str, Any], *, tolerance: float = 0.0) -> str:
    """Each has its `losses`, and perhaps a `digest` of its weights with whether they are `finite`."""
    if not all(
        run["losses"] and np.isfinite(run["losses"]).all() and run.get("finite", True)
        for run in (result, stock)
    ):
        return NOT_FINITE
    if (result["losses"], result.get("digest")) == (stock["losses"], stock.get("digest")):
        return "same bits" if result.get("digest") else "same losses"
    is_close = tolerance and np.allclose(result["losses"], stock["losses"], rtol=tolerance)
    return f"within {tolerance:.1%}" if is_close else DIFFERS
