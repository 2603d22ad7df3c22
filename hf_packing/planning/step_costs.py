"""What a pass through a model costs, in tokens computed and in memory, for any choice of a step's examples."""

from collections.abc import Hashable, Sequence
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hf_packing.core.ragged import Ints, Numbers
from hf_packing.planning.prefixes import common_length, in_prefix_order

Floats = NDArray[np.float64]

#: A token's attention costs as much as the rest of its layer if so many precede it: 6 times a width of 4,096.
_ATTENTION_LENGTH = 24_576
#: The memory of a place that the layers do not compute, as a share of one that they do. It has a copy of the last
#: hidden state, and a shared token has its keys and values gathered for each example.
_UNCOMPUTED = 1 / 16


class Form(Enum):
    """How a pass holds its examples."""

    #: One after the other.
    PACKED = auto()
    #: In padded rows, whose padding the model skips.
    SKIPS_PADDING = auto()
    #: In padded rows, all of which the model computes.
    PADDED = auto()


class Item(NamedTuple):
    """What stays in one pass: an example, or those whose loss is one, such as a preference pair."""

    #: The token ids of each example, without padding. All have one dtype.
    sequences: Sequence[Numbers]
    #: The positions that are computed even where they are shared, such as those at which the output layer runs.
    trained: int = 0
    #: Items of different kinds never share a pass.
    kind: Hashable = None
    #: That of its padded rows, if not their longest. Parts that are padded each by itself, such as a source and a
    #: target, each have one.
    width: int | tuple[int, ...] = 0


def attention_cost(lengths: Ints) -> Floats:
    """In tokens, with each one's attention to those before it."""
    return np.asarray(lengths * (1 + lengths / (2 * _ATTENTION_LENGTH)), np.float64)


class PassCosts:
    """Items of one kind, numbered so that those that belong together are neighbours.

    A pass is a rising array of those numbers, and ``order`` leads back to the items.
    """

    def __init__(self, items: Sequence[Item], form: Form, shares_prefixes: bool) -> None:
        self.form = form
        lengths = [[len(sequence) for sequence in item.sequences] for item in items]
        parts = np.array([item.width for item in items]).reshape(len(items), -1)
        parts[:, 0] += np.maximum(np.array(list(map(max, lengths))) - parts.sum(axis=1), 0)
        widths = parts.sum(axis=1)
        shares_prefixes = shares_prefixes and form != Form.PADDED
        #: With ``order``, the tokens that each item has in common with the one before.
        self.order, self.links = np.argsort(-widths, kind="stable"), np.zeros(len(items), np.int64)
        if shares_prefixes:
            self.order, self.links = in_prefix_order([item.sequences[0] for item in items])
        rows = np.array(list(map(len, lengths)))
        firsts, flat = np.cumsum(rows) - rows, np.concatenate(lengths)
        within = np.zeros_like(flat)
        for number in np.flatnonzero(rows > 1) if shares_prefixes else ():
            sequences, first = items[number].sequences, firsts[number]
            within[first + 1 : first + len(sequences)] = list(map(common_length, sequences, sequences[1:]))

        def by_item(values: Numbers) -> Numbers:
            return np.add.reduceat(values, firsts)[self.order]

        #: Of each item, alone in a pass.
        self.tokens, self.stored = by_item(flat - within), by_item(flat)
        self.costs = by_item(attention_cost(flat) - attention_cost(within)).astype(np.float64)
        self.rows, self.widths, self._parts = rows[self.order], widths[self.order], parts[self.order]
        self.trained = np.array([item.trained for item in items])[self.order]
        self._least_links = _sparse_table(np.append(self.links, 0))

    def __len__(self) -> int:
        return len(self.order)

    def cost(self, members: Ints) -> float:
        """The work of a pass, in tokens with their attention."""
        if self.form == Form.PADDED:
            return float(self.rows[members].sum() * attention_cost(self._width(members)))
        return float(self.costs[members].sum() - attention_cost(self._common(members[:-1], members[1:])).sum())

    def size(self, members: Ints) -> float:
        """The tokens that a pass computes, or more where its memory would be that of more."""
        padded = self.rows[members].sum() * self._width(members)
        if self.form == Form.PADDED:
            return float(padded)
        computed = self.tokens[members].sum() - self._common(members[:-1], members[1:]).sum()
        held = self.stored[members].sum() if self.form == Form.PACKED else padded
        return float(max(computed + _UNCOMPUTED * (held - computed), self.trained[members].sum()))

    def added_costs(self, numbers: Ints, members: Ints) -> Floats:
        """What each of these items adds to the cost of the other members of a pass."""
        fenced = np.concatenate([[-1], members, [len(self)]])
        before, after = fenced[fenced.searchsorted(numbers) - 1], fenced[fenced.searchsorted(numbers, "right")]
        shared = np.maximum(self._common(before, numbers), self._common(numbers, after))
        return self.costs[numbers] - attention_cost(shared)

    def _width(self, members: Ints) -> Ints:
        return np.asarray(self._parts[members].max(axis=0, initial=0).sum())

    def _common(self, before: Ints, after: Ints) -> Ints:
        """What two items have in common is the least of the links between them."""
        level = np.frexp(after - before)[1] - 1
        least: Ints = np.minimum(
            self._least_links[level, before + 1], self._least_links[level, after + 1 - (1 << level)]
        )
        return least


def _sparse_table(values: Ints) -> Ints:
    """Row ``k`` has the least of each ``2**k`` values in a row."""
    table = [values]
    while 2 ** len(table) <= len(values):
        table.append(np.minimum(table[-1], np.roll(table[-1], -(2 ** (len(table) - 1)))))
    return np.stack(table)
