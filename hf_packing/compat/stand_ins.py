"""Nodes that stand in for a part of a stream, and the cuts at which a tree is taken apart for them."""

from collections.abc import Callable, Iterator
from copy import copy, deepcopy
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from datasets import Features
from datasets.iterable_dataset import (
    FormattedExamplesIterable,
    InterleavedShardsExamplesIterable,
    MappedExamplesIterable,
    RebatchedArrowExamplesIterable,
    RepeatExamplesIterable,
    SelectColumnsIterable,
    _BaseExamplesIterable,
)

from hf_packing.compat.nodes import can_be_divided, may_join_rows, reseeded, walk, with_shuffled_shards
from hf_packing.compat.stage import Node, Stage, State

#: What later steps have done to a node: shuffled its shards with a generator, or shifted its seeds by a number.
Changes = tuple[np.random.Generator | int, ...]


class _StandIn(_BaseExamplesIterable):  # type: ignore[misc]
    """It has the types of the node that it stands for, and no state."""

    num_shards, sleep_on_threads_shutdown = 1, False

    def __init__(self, node: Node) -> None:
        super().__init__()
        self._features, self._is_typed = node.features, node.is_typed

    @property
    def features(self) -> Features | None:
        return self._features

    @property
    def is_typed(self) -> bool:
        return bool(self._is_typed)

    def _init_state_dict(self) -> State:
        self._state_dict: State = {}
        return self._state_dict


class Elsewhere(_StandIn):
    """Stands for a node that other processes read. It has no rows, and notes the ``changes`` that they must make."""

    changes: Changes = ()

    def __iter__(self) -> Iterator[Any]:
        return iter(())

    def shuffle_data_sources(self, generator: np.random.Generator) -> "Elsewhere":
        return self._after(deepcopy(generator))

    def shift_rngs(self, value: int) -> "Elsewhere":
        return self._after(int(value))

    def shard_data_sources(self, num_shards: int, index: int, contiguous: bool = True) -> "Elsewhere":
        return self

    def _after(self, change: np.random.Generator | int) -> "Elsewhere":
        node = copy(self)
        node.changes = (*self.changes, change)
        return node


def with_changes_made(node: Node, changes: Changes) -> Node:
    for change in changes:
        node = reseeded(node, change) if isinstance(change, int) else with_shuffled_shards(node, deepcopy(change))
    return node


class Given(_StandIn):
    """Gives some rows that were read from the node, as a table or as dicts."""

    def __init__(self, node: Node, rows: "pa.Table | list[dict[str, Any]]") -> None:
        super().__init__(node)
        self.rows = rows

    def __iter__(self) -> Iterator[tuple[int, dict[str, Any]]]:
        return enumerate(self.rows.to_pylist() if isinstance(self.rows, pa.Table) else self.rows)

    def _iter_arrow(self) -> Iterator[tuple[int, pa.Table]]:
        yield 0, self.rows

    @property
    def iter_arrow(self) -> Callable[[], Iterator[tuple[int, pa.Table]]] | None:
        return self._iter_arrow if isinstance(self.rows, pa.Table) else None


class Cut(NamedTuple):
    """A node as its last steps that take each row by itself, from the top down, and the ``raw`` node beneath them."""

    steps: list[Node]
    raw: Node

    @classmethod
    def of(cls, node: Node) -> "Cut":
        steps = []
        while _takes_each_row_alone(node):
            steps.append(node)
            node = node.inputs[0] if isinstance(node, Stage) else node.ex_iterable
        return cls(steps, node)

    @property
    def by_row(self) -> bool:
        """Whether the steps ask for dicts, even where there are tables."""
        return bool(self.steps) and isinstance(self.steps[-1], MappedExamplesIterable)

    @property
    def most_parts(self) -> int:
        """Into which the shards may be divided. Each part would ``repeat`` at its own pace."""
        repeats = any(isinstance(each, RepeatExamplesIterable) for each in walk(self.raw))
        return self.raw.num_shards if can_be_divided(self.raw) and not repeats else 1

    def on(self, rows: "pa.Table | list[dict[str, Any]]") -> Node:
        """The steps, over these raw rows."""
        node: Node = Given(self.raw, rows)
        for step in reversed(self.steps):
            node = _with_input(step, node)
        return node


def with_inputs_of(node: Node, is_wanted: Callable[[Stage], bool], change: Callable[[Node], Node]) -> Node | None:
    """A copy with other inputs for a wanted stage, which only the caller's thread reads. None if there is none.

    Of wanted stages within each other, the innermost one that reads an input counts.
    """
    if isinstance(node, Stage) and is_wanted(node):
        stage = copy(node)
        stage.ex_iterables = [with_inputs_of(each, is_wanted, change) or change(each) for each in node.inputs]
        return stage
    child = node.inputs[0] if isinstance(node, Stage) else getattr(node, "ex_iterable", None)
    changed = None if child is None else with_inputs_of(child, is_wanted, change)
    if changed is None or isinstance(node, InterleavedShardsExamplesIterable):  # it reads its one shard in a thread
        return changed
    return _with_input(node, changed)


def _with_input(node: Node, child: Node) -> Node:
    node = copy(node)
    vars(node).update({"ex_iterables": [child]} if isinstance(node, Stage) else {"ex_iterable": child})
    return node


def _takes_each_row_alone(node: Node) -> bool:
    if isinstance(node, Stage):
        return node.runner.traits.is_row_by_row
    kinds = MappedExamplesIterable | FormattedExamplesIterable | RebatchedArrowExamplesIterable | SelectColumnsIterable
    counts_rows = getattr(node, "with_indices", False) or getattr(node, "drop_last_batch", False)
    return isinstance(node, kinds) and not counts_rows and not may_join_rows(node)
