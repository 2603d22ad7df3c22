"""Around four methods of ``IterableDataset``. A stream that has no stage of this library behaves as before."""

import warnings
from collections.abc import Callable
from copy import copy, deepcopy
from typing import Any

from datasets import IterableDataset
from datasets.iterable_dataset import FormattedExamplesIterable, RebatchedArrowExamplesIterable

from hf_packing.compat.nodes import forgets_rows, rank_of, runners_under, stream_like
from hf_packing.compat.repeat import FreshRepeat
from hf_packing.compat.stage import Node, Stage, State
from hf_packing.core.errors import SetupError

Method = Callable[..., Any]

_RANK = "rank"
_LOSES_ITS_BUFFER = (
    "the .shuffle() at the end of this stream holds rows that no state keeps, so a resume would lose them: "
    "use hp.shuffle(stream) in its place"
)


def state_dict(state_of: Method, stream: IterableDataset) -> State:
    state: State = state_of(stream)
    if runners_under(stream._ex_iterable):
        state.setdefault(_RANK, list(rank_of(stream)))
        if forgets_rows(stream._ex_iterable):
            warnings.warn(_LOSES_ITS_BUFFER, stacklevel=3)
    return state


def load_state_dict(load: Method, stream: IterableDataset, state_dict: State) -> None:
    load(stream, state_dict)
    if state_dict and runners_under(stream._ex_iterable):
        # `datasets` ignores a state from another epoch in silence.
        if not stream.epoch:
            stream.set_epoch(state_dict["epoch"])
        # `StatefulDataLoader` asks its workers before they start, and must not be given the stream's beginning.
        if stream.epoch == state_dict["epoch"]:
            stream._state_dict = deepcopy(state_dict)


def start_iteration(prepare: Method, stream: IterableDataset, *arguments: Any, **keywords: Any) -> Node:
    saved = stream._starting_state_dict
    is_resumed = saved and saved["epoch"] == stream.epoch and runners_under(stream._ex_iterable)
    if saved and saved["epoch"] > stream.epoch and runners_under(stream._ex_iterable):
        raise SetupError(f"this state was saved in epoch {saved['epoch']}, but the stream is set to {stream.epoch}")
    if is_resumed:
        _check_resumable(stream, saved)
    try:
        node = prepare(stream, *arguments, **keywords)
    except (KeyError, IndexError) as error:
        if not is_resumed:
            raise
        raise SetupError(
            "this state was saved from a stream with other steps, or with another number of ranks"
        ) from error
    return node if arguments or keywords else _past_the_formatter(node)


def repeat_afresh(repeat: Method, stream: IterableDataset, num_times: int | None) -> IterableDataset:
    if any(runner.traits.is_seeded for runner in runners_under(stream._ex_iterable)):
        return stream_like(stream, FreshRepeat(stream._ex_iterable, num_times))
    return repeat(stream, num_times)


def _past_the_formatter(node: Node) -> Node:
    """Where a stage's rows go straight to the torch formatter, the stage makes the tensors itself, as views."""
    if not isinstance(node, FormattedExamplesIterable) or getattr(node.formatting, "format_type", None) != "torch":
        return node
    rows, stage = node.ex_iterable, getattr(node.ex_iterable, "ex_iterable", None)
    if not isinstance(rows, RebatchedArrowExamplesIterable) or not isinstance(stage, Stage):
        return node
    was_saved_behind_the_formatter = rows._state_dict["previous_state"] is not None
    if was_saved_behind_the_formatter or stage.features != node.features:
        return node
    rows.ex_iterable = copy(stage)
    rows.ex_iterable.as_tensors = True
    return rows


def _check_resumable(stream: IterableDataset, saved: State) -> None:
    if forgets_rows(stream._ex_iterable):
        raise SetupError(_LOSES_ITS_BUFFER)
    rank, ranks = rank_of(stream)
    saved_rank, saved_ranks = saved.get(_RANK, (rank, ranks))
    if (saved_rank, saved_ranks) != (rank, ranks):
        raise SetupError(
            f"this state was saved by rank {saved_rank} of {saved_ranks}, and this is rank {rank} of {ranks}: "
            "resume with the same number of ranks, each from its own state"
        )
