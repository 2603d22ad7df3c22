"""``plan_packs``: decide which examples share a pack, from their lengths alone."""

import heapq
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from hf_packing.core.errors import MAX_PACK_TOKENS, DataError, SetupError, check_choice, check_int, check_optional_int
from hf_packing.core.ragged import Ints, offsets_of
from hf_packing.planning import ordered
from hf_packing.planning.arrays import Seed, Shuffler, as_lengths
from hf_packing.planning.best_fit import best_fit
from hf_packing.planning.bounds import lower_bound
from hf_packing.planning.budget import EXAMPLES, TARGET_TOKENS, TOKENS, Budget, Costs, Limit, as_one_side
from hf_packing.planning.optimal import optimal
from hf_packing.planning.pairs import pack_pairs
from hf_packing.planning.patterns import PatternTable, assign_rows, histogram_of
from hf_packing.planning.shuffling import remix, shuffle_packs
from hf_packing.planning.tight import tight

STRATEGIES = ("tight", "bfd", "sequential", "wrap", "optimal")
#: Named by a sampler's state, which is resumed by planning again. Raise it when a seed would give another plan.
PLANNER_VERSION = 1
# With fewer examples than this for each distinct length, swapping equal lengths hardly changes who shares a pack.
_FEW_PER_LENGTH = 1.3


@dataclass(frozen=True, eq=False)
class Plan:
    """Packs of example indices: ``len(plan)`` packs, and iterating gives each pack's indices.

    Pack ``i`` is ``indices[offsets[i]:offsets[i + 1]]``. No plan can have fewer packs than ``lower_bound``.
    Only ``wrap`` cuts examples: an index then recurs, and ``starts`` and ``lengths`` describe each piece.
    """

    indices: Ints = field(repr=False)
    offsets: Ints = field(repr=False)
    lower_bound: int
    starts: Ints | None = field(default=None, repr=False)
    lengths: Ints | None = field(default=None, repr=False)
    note: str | None = None

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, pack: int) -> list[int]:
        pack = range(len(self))[pack]
        indices: list[int] = self.indices[self.offsets[pack] : self.offsets[pack + 1]].tolist()
        return indices

    def __iter__(self) -> Iterator[list[int]]:
        return map(self.__getitem__, range(len(self)))


@dataclass(frozen=True)
class PlanOptions:
    """The options of ``pack`` that decide the plan, checked."""

    max_length: int
    strategy: str = "tight"
    max_examples: int | None = None
    max_target_length: int | None = None
    limits: Mapping[str, int] | None = None

    def __post_init__(self) -> None:
        check_choice("strategy", self.strategy, STRATEGIES)
        # Plain ints, because NumPy's overflow in bitsets and do not fit in JSON.
        object.__setattr__(self, "max_length", check_int("max_length", self.max_length, maximum=MAX_PACK_TOKENS))
        for name in (EXAMPLES, TARGET_TOKENS):
            object.__setattr__(self, name, check_optional_int(name, getattr(self, name), MAX_PACK_TOKENS))
        object.__setattr__(self, "limits", _checked_limits(self.limits))
        if self.max_target_length:
            self.check_strategy_for("pairs")
        if self.limits:
            self.check_strategy_for("under further limits")

    def check_strategy_for(self, what: str) -> None:
        """Raises ``SetupError`` for a strategy that knows only tokens and a number of single examples."""
        if self.strategy in ("wrap", "optimal"):
            raise SetupError(f"strategy={self.strategy!r} cannot pack {what}; use 'tight' or 'sequential'")

    @property
    def keeps_order(self) -> bool:
        return self.strategy in ("sequential", "wrap")

    @property
    def budget(self) -> Budget:
        named = [Limit(name, getattr(self, name)) for name in (TOKENS, TARGET_TOKENS, EXAMPLES) if getattr(self, name)]
        on_columns = [Limit(f"limits[{name!r}]", capacity, name) for name, capacity in (self.limits or {}).items()]
        return Budget((*named, *on_columns))


def _checked_limits(limits: object) -> dict[str, int] | None:
    if limits is None:
        return None
    if not isinstance(limits, Mapping) or not all(isinstance(name, str) for name in limits):
        raise SetupError(f"limits must be a dict from column names to whole numbers, got {limits!r}")
    checked = {name: check_int(f"limits[{name!r}]", limits[name], maximum=MAX_PACK_TOKENS) for name in sorted(limits)}
    return checked or None


def plan_packs(
    lengths: ArrayLike, max_length: int, *, strategy: str = "tight", seed: int = 0, max_examples: int | None = None
) -> Plan:
    """Group examples into packs of at most ``max_length`` tokens and ``max_examples`` examples.

    ``seed`` changes who shares a pack and the order of packs, never their number.
    Memory is a few integers per example.

    >>> sorted(plan_packs([5, 3, 4, 4], 8))
    [[0, 1], [2, 3]]
    """
    options = PlanOptions(max_length, strategy, max_examples)
    return make_plan({TOKENS: as_lengths(lengths)}, options, check_int("seed", seed, minimum=0))


def make_plan(costs: Costs, options: PlanOptions, seed: Seed, slack: int = 0) -> Plan:
    """Packs that keep the options' budget. ``tight`` stops searching within ``slack`` packs of the bound.

    ``costs`` has an entry for each limit. Without one for ``max_examples``, each example counts as one.
    """
    lengths, capacity = costs[TOKENS], options.max_length
    budget, max_examples = options.budget, None
    if EXAMPLES not in costs or (costs[EXAMPLES] == 1).all():
        # Counting is a limit that every strategy keeps by itself.
        budget, max_examples = budget.without(EXAMPLES), options.max_examples
    if not len(lengths):
        return Plan(lengths, np.zeros(1, np.int64), 0)
    if options.strategy == "wrap":
        indices, starts, sizes, offsets = ordered.wrap(lengths, capacity, max_examples)
        bound = max(-(-int(lengths.sum()) // capacity), -(-len(lengths) // (max_examples or len(lengths))))
        return Plan(indices, offsets, bound, starts, sizes)
    if lengths.max() > capacity:
        index = int(np.argmax(lengths > capacity))
        raise DataError(f"example {index} has {lengths[index]} tokens, more than max_length={capacity}")

    histogram, others = histogram_of(lengths), budget.without(TOKENS).sides(costs)
    other_bounds = [lower_bound(histogram_of(side[side > 0]), limit) for side, limit in others]
    bound = max([lower_bound(histogram, capacity, max_examples), *other_bounds])
    if options.strategy == "sequential":
        return Plan(np.arange(len(lengths)), ordered.sequential(budget.sides(costs), max_examples), bound)

    shuffler, note = Shuffler(seed), None
    if others:
        rows, counts = pack_pairs([(lengths, capacity), as_one_side(others)], max_examples, shuffler)
        return _mixed_plan(rows, counts, shuffler, bound, note)
    if options.strategy == "bfd":
        table = best_fit(histogram, capacity, max_examples)
    elif options.strategy == "tight":
        table = tight(histogram, capacity, max_examples, bound + slack)
    else:
        patterns, bound, note = optimal(histogram, capacity, max_examples, bound)
        table = PatternTable.of(patterns)
    rows, counts = assign_rows(table, lengths, shuffler)
    if len(lengths) < _FEW_PER_LENGTH * len(histogram):
        rows, counts = remix(*shuffle_packs(rows, counts, shuffler), lengths, max_examples, shuffler)
    return _mixed_plan(rows, counts, shuffler, bound, note)


def _mixed_plan(rows: Ints, counts: Ints, shuffler: Shuffler, bound: int, note: str | None) -> Plan:
    rows, counts = shuffle_packs(rows, counts, shuffler)
    return Plan(rows, offsets_of(counts), bound, note=note)


def spread(offsets: Ints, extra: int) -> Ints:
    """Add ``extra`` packs to a plan's offsets by halving those with the most examples. The order of examples stays."""
    if not extra:
        return offsets
    if len(offsets) - 1 + extra > offsets[-1]:
        raise DataError(
            f"{offsets[-1]} examples cannot fill {len(offsets) - 1 + extra} packs, and none is dropped or repeated "
            "to even the count. Raise max_length so that examples share packs, or train through hp.even_steps"
        )
    sizes = np.diff(offsets)
    largest = np.argsort(-sizes, kind="stable")[:extra]
    heap = list(zip((-sizes[largest]).tolist(), offsets[largest].tolist(), strict=True))
    cuts = []
    for _ in range(extra):
        negative_size, start = heapq.heappop(heap)
        half = -negative_size // 2
        cuts.append(start + half)
        heapq.heappush(heap, (-half, start))
        heapq.heappush(heap, (negative_size + half, start + half))
    return np.sort(np.append(offsets, cuts))
