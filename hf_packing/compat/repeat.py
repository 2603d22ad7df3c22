"""``repeat`` over a stream that this library packs, mixes or shuffles: each pass draws other random numbers."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from datasets.iterable_dataset import RepeatExamplesIterable

from hf_packing.compat.nodes import reseeded, shuffle_buffers, started, with_shuffled_shards
from hf_packing.compat.stage import Node, State

# Epochs and DataLoader workers shift the seeds by small numbers, and passes must not coincide with those.
_SEEDS_PER_PASS = 2**20


def for_pass(node: Node, number: int) -> Node:
    """The node as it is read in this pass, from 0. Its shards change their order only if the user has shuffled them."""
    if not number:
        return node
    shift = number * _SEEDS_PER_PASS
    return reseeded(with_shuffled_shards(node, [shift]) if shuffle_buffers(node) else node, shift)


class FreshRepeat(RepeatExamplesIterable):  # type: ignore[misc]
    """Its state is that of the base class, and the pass whose seeds are in use.

    A state from before that field existed goes on with the first pass's seeds until its own pass ends.
    """

    def _init_state_dict(self) -> State:
        state: State = super()._init_state_dict()
        state["seeded_as"] = 0
        return state

    def __iter__(self) -> Iterator[Any]:
        return self._passes(iter, lambda row: 1)

    def _iter_arrow(self) -> Iterator[Any]:
        return self._passes(lambda node: node.iter_arrow(), len)

    def _passes(self, items_of: Callable[[Node], Iterator[Any]], size_of: Callable[[Any], int]) -> Iterator[Any]:
        state = self._state_dict or self._init_state_dict()
        node, is_resumed = self.ex_iterable, True
        if state["seeded_as"]:
            node = started(for_pass(node, state["seeded_as"]), node.state_dict())
        while self.num_times is None or state["repeat_index"] < self.num_times:
            state["examples_iterable"], rows = node._state_dict, 0
            for key, item in items_of(node):
                rows += size_of(item)
                yield key, item
            if not rows and not is_resumed:
                return
            state["repeat_index"] += 1
            state["seeded_as"], is_resumed = state["repeat_index"], False
            node = started(for_pass(self.ex_iterable, state["seeded_as"]), None)
            state["examples_iterable"] = node._state_dict

    def shuffle_data_sources(self, generator: np.random.Generator) -> "FreshRepeat":
        return FreshRepeat(self.ex_iterable.shuffle_data_sources(generator), self.num_times)

    def shard_data_sources(self, num_shards: int, index: int, contiguous: bool = True) -> "FreshRepeat":
        return FreshRepeat(self.ex_iterable.shard_data_sources(num_shards, index, contiguous), self.num_times)

    def reshard_data_sources(self) -> "FreshRepeat":
        return FreshRepeat(self.ex_iterable.reshard_data_sources(), self.num_times)
