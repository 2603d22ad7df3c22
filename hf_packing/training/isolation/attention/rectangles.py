"""Where no kernel takes all spans at once: a few calls of the model's own attention, each on spans of like size."""

from typing import NamedTuple

import numpy as np
import torch

from hf_packing.core.ragged import Flags, Ints, ranges
from hf_packing.planning.like_lengths import like_lengths
from hf_packing.training.batches.transfers import Indices
from hf_packing.training.isolation.attention.kernels import States
from hf_packing.training.isolation.attention.rules import Rule
from hf_packing.training.isolation.attention.spans import Spans
from hf_packing.training.isolation.groups import take_copies

#: What one more call costs, in pairs of tokens.
_CPU_CALL_COST, _ACCELERATOR_CALL_COST = 2**12, 2**18
#: On an accelerator, for whole spans and again for tails.
_MOST_CALLS = 4
#: Gathering a key costs about as much as so many queries' attention to it.
_GATHERING = 16


class Shape(NamedTuple):
    spans: int
    queries: int
    keys: int
    #: Its spans are whole, and padded on the right, so a causal kernel needs no mask. Tails are padded on the left.
    is_whole: bool
    has_padding: bool


class Rectangles:
    """A span that is mostly new is attended to whole. Of the others only the tail is, against all its keys.

    On an accelerator the sizes are rounded up, so that they repeat: cuDNN plans anew for each shape that it meets.
    ``limit`` is the model's longest row, which some attention functions have a table for.
    """

    def __init__(self, spans: Spans, on_cpu: bool, limit: int | None) -> None:
        self._has_copies, self._on_cpu, self._limit = spans.key_tokens is not None, on_cpu, limit
        keys, is_whole = spans.keys.lengths, 2 * spans.shared <= spans.keys.lengths
        sizes = self._rounded(np.stack([np.where(is_whole, keys, spans.queries.lengths), keys], axis=1))
        self.shapes: list[Shape] = []
        query_places, key_places, tables = [], [], []
        way_back, done = np.zeros(spans.queries.size, np.int64), 0
        for members in self._groups(sizes, is_whole):
            count = len(members) if on_cpu else int(_round_up(np.array(len(members)), steps=2, least_step=1))
            height, width = sizes[members].max(axis=0).tolist()
            shape = Shape(count, height, width, bool(is_whole[members[0]]), bool((keys[members] < width).any()))
            places, table, first_outputs = _lay_out(spans, np.resize(members, count), shape)
            counts = spans.queries.lengths[members]
            way_back[ranges(spans.queries.starts[members], counts)] = ranges(
                done + first_outputs[: len(members)], counts
            )
            self.shapes.append(shape)
            query_places.append(places[:, width - height :].ravel())
            key_places.append(places.ravel())
            tables.append(table)
            done += count * height
        tokens = [np.concatenate(places) for places in (query_places, key_places)]
        tokens = tokens if spans.key_tokens is None else [spans.key_tokens[places] for places in tokens]
        self._indices = Indices(*tokens, way_back, *tables)

    def split(self, states: States) -> list[tuple[torch.Tensor, ...]]:
        """From (tokens, heads, size) to the queries, keys and values of each call, as (spans, heads, length, size)."""
        queries, keys, *_ = self._indices.on(states[0].device)
        sides = []
        for number, (values, tokens) in enumerate(zip(states, (queries, keys, keys), strict=True)):
            shapes = [(shape.spans, shape.keys if number else shape.queries) for shape in self.shapes]
            taken = take_copies(values, tokens) if self._has_copies and number else values.index_select(0, tokens)
            parts = taken.split([rows * length for rows, length in shapes])
            sides.append([part.unflatten(0, shape).transpose(1, 2) for part, shape in zip(parts, shapes, strict=True)])
        return list(zip(*sides, strict=True))

    def join(self, outputs: States) -> torch.Tensor:
        """From one (spans, length, heads, size) for each call to (tokens, heads, size)."""
        way_back = self._indices.on(outputs[0].device)[2]
        return torch.cat([output.flatten(0, 1) for output in outputs]).index_select(0, way_back)

    def real_keys(self, number: int, device: torch.device) -> torch.Tensor:
        """Of a call on whole spans, as (spans, keys)."""
        lengths = self._indices.on(device)[3 + number][2]
        return torch.arange(self.shapes[number].keys, device=device) < lengths[:, None]

    def rule_for(self, number: int, rule: Rule, by_depth: bool, device: torch.device) -> Rule:
        """A rule for the batch's rows, as one for a call. ``by_depth``: as if each span had the first row to itself."""
        shape, (rows, columns, lengths, padding) = self.shapes[number], self._indices.on(device)[3 + number]
        rows, columns = (rows * 0, columns * 0) if by_depth else (rows, columns)

        def in_the_call(span: torch.Tensor, head: torch.Tensor, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
            depths = [query + (shape.keys - shape.queries) - padding[span], key - padding[span]]
            nearest = [depth.clamp(min=0).minimum(lengths[span] - 1) for depth in depths]
            return rule(rows[span], head, *(columns[span] + depth for depth in nearest)) & (nearest[1] == depths[1])

        return in_the_call

    def _groups(self, sizes: Ints, is_whole: Flags) -> list[Ints]:
        most, worth = (None, _CPU_CALL_COST) if self._on_cpu else (_MOST_CALLS, _ACCELERATOR_CALL_COST)
        wholes, tails = np.flatnonzero(is_whole), np.flatnonzero(~is_whole)
        kinds = ((wholes, sizes[wholes, 1] ** 2), (tails, sizes[tails] + np.array([_GATHERING, 0])))
        return [spans[group] for spans, costs in kinds if len(spans) for group in like_lengths(costs, most, worth)]

    def _rounded(self, lengths: Ints) -> Ints:
        if self._on_cpu:
            return lengths
        rounded = _round_up(lengths, steps=4, least_step=64)
        return rounded if self._limit is None or lengths.max() > self._limit else np.minimum(rounded, self._limit)


def _lay_out(spans: Spans, members: Ints, shape: Shape) -> tuple[Ints, Ints, Ints]:
    """The place of each key of a call, whose last columns are also its queries. Padding repeats the nearest token.

    With it come each span's row, column, length and padding on the left, and its first own query among the outputs.
    """
    starts, lengths = spans.keys.starts[members], spans.keys.lengths[members]
    padding = np.zeros_like(lengths) if shape.is_whole else shape.keys - lengths
    places = starts[:, None] + (np.arange(shape.keys) - padding[:, None]).clip(0, lengths[:, None] - 1)
    first_queries = padding + spans.shared[members] - (shape.keys - shape.queries)
    table = np.stack([*np.divmod(starts, spans.keys.shape[1]), lengths, padding])
    return places, table, shape.queries * np.arange(shape.spans) + first_queries


def _round_up(sizes: Ints, steps: int, least_step: int) -> Ints:
    """To one of so many ``steps`` between two powers of two.

    >>> _round_up(np.array([1, 5, 8, 9, 13]), steps=2, least_step=1).tolist()
    [1, 6, 8, 12, 16]
    """
    step = np.maximum(2 ** np.frexp(sizes - 1)[1].astype(np.int64) // (2 * steps), least_step)
    return np.asarray(-(-sizes // step) * step)
