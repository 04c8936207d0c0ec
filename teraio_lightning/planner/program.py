"""A sparse linear program, built entry by entry and solved again cheaply after small changes."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import cached_property

import highspy
import numpy as np

from teraio_lightning.planner.lifetimes import Floats

_MOST_INTERIOR_STEPS = 200  # a few dozen are usual
_FEWEST_SIMPLEX_STEPS, _FRESH = 1000, 100  # the second is for each row, without an earlier solution


class Program:
    """Minimises cost over non-negative columns. Rows and columns are fixed by the first other call."""

    def __init__(self) -> None:
        self._rows: list[tuple[float, float]] = []
        self._columns: list[dict[int, float]] = []
        self._costs: list[float] = []
        self._warm = False

    def row(
        self, lower: float = -math.inf, upper: float = math.inf, entries: Mapping[int, float] = {}
    ) -> int:
        for column, value in entries.items():
            self._columns[column][len(self._rows)] = value
        self._rows.append((lower, upper))
        return len(self._rows) - 1

    def column(self, entries: Mapping[int, float], cost: float = 0) -> int:
        self._columns.append({row: value for row, value in entries.items() if value})
        self._costs.append(cost)
        return len(self._columns) - 1

    def add_costs(self, extra: Mapping[int, float]) -> None:
        costs = np.array([self._costs[column] + cost for column, cost in extra.items()])
        self._solver.changeColsCost(len(extra), np.array(list(extra), np.int32), costs)
        self._warm = self._warm and not extra

    def set_bounds(self, row: int, lower: float = -math.inf, upper: float = math.inf) -> None:
        self._solver.changeRowBounds(row, lower, upper)

    def solve(self) -> Floats:
        # Interior points are faster from scratch, and the simplex method after bounds have changed. Either
        # can circle for ever, so each has a limit on its steps, and a fresh start follows.
        rows = self._solver.getNumRow()
        attempts = [("simplex", rows)] * self._warm + [("ipm", _FRESH * rows), ("simplex", _FRESH * rows)]
        for method, most_steps in attempts:
            self._solver.setOptionValue("solver", method)
            self._solver.setOptionValue("simplex_iteration_limit", most_steps + _FEWEST_SIMPLEX_STEPS)
            self._solver.run()
            if self._solver.getModelStatus() == highspy.HighsModelStatus.kOptimal:
                self._warm = True
                return np.array(self._solver.getSolution().col_value)
            status = self._solver.getModelStatus()
            self._solver.clearSolver()
        raise ArithmeticError(f"The planner's linear program ended with {status}.")

    def objective(self) -> float:
        return float(self._solver.getObjectiveValue())

    @cached_property
    def _solver(self) -> highspy.Highs:
        model = highspy.HighsLp()
        model.num_col_, model.num_row_ = len(self._columns), len(self._rows)
        model.col_cost_, model.col_upper_ = np.array(self._costs), np.full(len(self._columns), math.inf)
        model.col_lower_ = np.zeros(len(self._columns))
        model.row_lower_, model.row_upper_ = np.array(self._rows, float).T.copy()
        model.a_matrix_.start_ = np.cumsum([0, *map(len, self._columns)]).tolist()
        model.a_matrix_.index_ = [row for column in self._columns for row in column]
        model.a_matrix_.value_ = [value for column in self._columns for value in column.values()]
        solver = highspy.Highs()
        solver.setOptionValue("output_flag", False)
        solver.setOptionValue("threads", 1)
        solver.setOptionValue("ipm_iteration_limit", _MOST_INTERIOR_STEPS)
        solver.passModel(model)
        self._columns.clear()
        return solver
