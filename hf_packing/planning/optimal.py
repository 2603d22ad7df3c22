"""The cutting-stock linear programme: a lower bound with a proof, and a plan rounded from it."""

import logging
from typing import Any

import numpy as np

from hf_packing.core.errors import missing_extra
from hf_packing.core.ragged import Ints, Numbers, offsets_of
from hf_packing.planning.bounds import lower_bound
from hf_packing.planning.knapsack import best_packs
from hf_packing.planning.patterns import Histogram, Pattern, count_packs
from hf_packing.planning.tight import tight

logger = logging.getLogger(__name__)

#: The programme is solved while distinct lengths x max_length x (max_examples + 1) stays below this.
MAX_TABLE_CELLS = 25_000_000
MAX_DISTINCT_LENGTHS = 2048
# Work is counted in knapsack cells, and simplex iterations at their cost in cells.
_MAX_WORK = 12_000_000_000
_CELLS_PER_PIVOT_ROW = 400
_COLUMNS_PER_ROUND = 100
_PRICE_SCALE = 2**36
# Stopping as soon as the bound is known would leave the rounding no room.
_ROUNDING_SLACK = 0.5


def optimal(
    histogram: Histogram, capacity: int, max_examples: int | None, bound: int
) -> tuple[list[Pattern], int, str | None]:
    """Returns the patterns, a proven bound, and a note if the programme was not solved to its end."""
    try:
        import highspy
    except ImportError as error:
        raise missing_extra('strategy="optimal"', "optimal") from error
    best = tight(histogram, capacity, max_examples, bound).patterns()
    if count_packs(best) <= bound:
        return best, bound, None
    if max_examples and max_examples >= capacity // min(histogram):
        max_examples = None
    cells = len(histogram) * capacity * ((max_examples or 0) + 1)
    if cells > MAX_TABLE_CELLS or len(histogram) > MAX_DISTINCT_LENGTHS:
        note = (
            f"{len(histogram):,} distinct lengths at max_length={capacity:,} are too many for 'optimal'; used 'tight'"
        )
        logger.warning(note)
        return best, bound, note

    dive = _Dive(highspy, histogram, capacity, max_examples, best)
    while dive.counts.any() and dive.work < _MAX_WORK:
        amounts, needed = dive.solve()
        if not dive.fixed:
            bound = max(bound, needed)
        if count_packs(dive.fixed) + needed >= count_packs(best):
            break
        dive.round(amounts)
        rest = dive.histogram()
        finish = tight(rest, capacity, max_examples, lower_bound(rest, capacity, max_examples))
        best = min(best, dive.fixed + finish.patterns(), key=count_packs)
        if count_packs(best) <= bound:
            break
    if dive.work >= _MAX_WORK and count_packs(best) > bound:
        return best, bound, "'optimal' reached its work limit; this is the best plan that it found"
    return best, bound, None


class _Dive:
    """Solve the programme, fix the packs that it is surest of, and solve again for the rest."""

    def __init__(
        self, highspy: Any, histogram: Histogram, capacity: int, max_examples: int | None, start: list[Pattern]
    ) -> None:
        self.highspy = highspy
        self.lengths, self.counts = np.array(sorted(histogram.items()), np.int64).T.copy()
        self.capacity = capacity
        self.max_examples = max_examples
        self.fixed: list[Pattern] = []
        self.work = 0
        self.columns = np.zeros((len(start), len(self.lengths)), np.int32)
        for column, pattern in zip(self.columns, start, strict=True):
            for length, copies in pattern.items:
                column[np.searchsorted(self.lengths, length)] += copies

    def histogram(self) -> Histogram:
        return {length: n for length, n in zip(self.lengths.tolist(), self.counts.tolist(), strict=True) if n}

    def solve(self) -> tuple[Numbers, int]:
        """Generate columns. Returns how often to use each, and a bound on the packs still needed."""
        live = self.counts > 0
        self.lengths, self.counts = self.lengths[live], self.counts[live]
        new = np.unique(np.minimum(self.columns[:, live], self.counts), axis=0)
        solver, columns, needed = self._solver(), [], 0
        while True:
            columns.append(new.astype(np.int32))
            self._add_columns(solver, new)
            solver.run()
            solution, info = solver.getSolution(), solver.getInfo()
            prices = (np.clip(solution.row_dual, 0, 1) * _PRICE_SCALE).astype(np.int64)
            top, packs, cells = best_packs(self.lengths, self.counts, prices, self.capacity, self.max_examples)
            self.work += cells + info.simplex_iteration_count * len(self.lengths) * _CELLS_PER_PIVOT_ROW
            # No pack is worth more than `top`, whatever the solver's rounding: this division is the proof.
            worth = sum(price * n for price, n in zip(prices.tolist(), self.counts.tolist(), strict=True))
            needed = max(needed, -(-worth // max(top, 1)))
            values = packs @ prices
            better = np.argsort(-values, kind="stable")[:_COLUMNS_PER_ROUND]
            better = better[values[better] > _PRICE_SCALE * (1 + 1e-9)]
            settled = info.objective_function_value <= needed - _ROUNDING_SLACK
            if not len(better) or settled or self.work >= _MAX_WORK:
                self.columns = np.concatenate(columns)
                return np.array(solution.col_value), needed
            new = np.unique(packs[better], axis=0)

    def round(self, amounts: Numbers) -> None:
        whole = np.floor(amounts + 1e-6).astype(np.int64)
        if not whole.any():
            whole[np.argmax(amounts)] = 1
        for column, packs in zip(self.columns[whole > 0], whole[whole > 0].tolist(), strict=True):
            # The programme may cover a length more often than it occurs.
            while packs and (column := np.minimum(column, self.counts)).any():
                used = np.flatnonzero(column)
                times = min(packs, int((self.counts[used] // column[used]).min()))
                items = zip(self.lengths[used].tolist(), column[used].tolist(), strict=True)
                self.fixed.append(Pattern(times, list(items)))
                self.counts -= times * column
                packs -= times

    def _solver(self) -> Any:
        solver = self.highspy.Highs()
        # Primal simplex restarts well after columns are added.
        options = {"output_flag": False, "solver": "simplex", "simplex_strategy": 4, "presolve": "off"}
        for name, value in {**options, "dual_feasibility_tolerance": 1e-10}.items():
            solver.setOptionValue(name, value)
        rows, none = len(self.counts), np.zeros(0, np.int32)
        solver.addRows(rows, self.counts.astype(float), np.full(rows, np.inf), 0, none, none, np.zeros(0))
        return solver

    @staticmethod
    def _add_columns(solver: Any, columns: Ints) -> None:
        count, (owners, rows) = len(columns), np.nonzero(columns)
        starts = offsets_of(np.bincount(owners, minlength=count))[:-1].astype(np.int32)
        entries = (len(rows), starts, rows.astype(np.int32), columns[owners, rows].astype(float))
        solver.addCols(count, np.ones(count), np.zeros(count), np.full(count, np.inf), *entries)
