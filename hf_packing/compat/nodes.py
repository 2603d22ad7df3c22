"""Looking into the tree of nodes behind an ``IterableDataset``, and making changed copies of it."""

from collections.abc import Callable, Iterator, Sequence
from copy import copy, deepcopy

import numpy as np
from datasets import Dataset, DatasetInfo, IterableDataset
from datasets.iterable_dataset import (
    ArrowExamplesIterable,
    BufferShuffledExamplesIterable,
    CyclingMultiSourcesExamplesIterable,
    ExamplesIterable,
    FilteredExamplesIterable,
    FormattedExamplesIterable,
    HorizontallyConcatenatedMultiSourcesExamplesIterable,
    MappedExamplesIterable,
    RepeatExamplesIterable,
    SkipExamplesIterable,
    TakeExamplesIterable,
    VerticallyConcatenatedMultiSourcesExamplesIterable,
)
from datasets.utils.sharding import _split_gen_kwargs

from hf_packing.compat.stage import Node, Runner, Stage, State, seed_digest
from hf_packing.core.errors import SetupError

_Concatenation = VerticallyConcatenatedMultiSourcesExamplesIterable
_BY_POSITION = (SkipExamplesIterable, TakeExamplesIterable, HorizontallyConcatenatedMultiSourcesExamplesIterable)


def tree_of(stream: IterableDataset) -> Node:
    """The stream's own tree, which must not be iterated or changed."""
    return stream._ex_iterable


def source_of(stream: IterableDataset) -> Node:
    """A copy of the stream's tree, with a pending ``cast_column`` applied and no output format."""
    node = stream._ex_iterable
    if stream.features is not None and node.features != stream.features:
        node = FormattedExamplesIterable(node, None, stream.features, stream._token_per_repo_id)
    return _copy_tree(node)


def stream_like(stream: IterableDataset, node: Node, info: DatasetInfo | None = None) -> IterableDataset:
    """The rows of ``node``, with the stream's description, format and split among ranks."""
    return IterableDataset(
        node,
        info=info or stream.info,
        split=stream.split,
        formatting=deepcopy(stream._formatting),
        distributed=deepcopy(stream._distributed),
        token_per_repo_id=stream._token_per_repo_id,
    )


def with_stage(inputs: Sequence[IterableDataset], runner: Runner, description: str) -> IterableDataset:
    """A stream like the first of the inputs, whose rows come from the runner."""
    if any(other._distributed != inputs[0]._distributed for other in inputs):
        raise SetupError("these streams are split among ranks in different ways: join them first, and split the result")
    info = inputs[0].info.copy()
    info.features, info.description, info.splits = runner.features, description, None
    return stream_like(inputs[0], Stage([source_of(each) for each in inputs], runner), info)


def rank_of(stream: IterableDataset) -> tuple[int, int]:
    """The rank and the number of ranks that ``split_dataset_by_node`` was given."""
    split = stream._distributed
    return (split.rank, split.world_size) if split else (0, 1)


def formatted(node: Node, stream: IterableDataset) -> Node:
    """The node's rows as the stream would hand them out, but not split among ranks."""
    whole = stream_like(stream, node)
    whole._distributed = None
    return whole._prepare_ex_iterable_for_iteration()


def started(node: Node, state: State | None) -> Node:
    """A copy at its start or at ``state``. Sibling datasets share nodes, so the original is never iterated."""
    node = _copy_tree(node)
    node._init_state_dict()
    if state is not None:
        node.load_state_dict(state)
    return node


def walk(node: Node) -> Iterator[Node]:
    yield node
    for child in _children(node):
        yield from walk(child)


def leaves_of(node: Node) -> list[Node]:
    return [each for each in walk(node) if not _children(each)]


def with_nodes(node: Node, change: Callable[[Node], Node]) -> Node:
    """A copy of the tree. ``change`` is given each node's copy, and may alter it."""
    return change(_with_children(node, lambda child: with_nodes(child, change)))


def with_leaves(node: Node, change: Callable[[Node], Node]) -> Node:
    return with_nodes(node, lambda each: each if _children(each) else change(each))


def runners_under(node: Node) -> list[Runner]:
    return [each.runner for each in walk(node) if isinstance(each, Stage)]


def nearest_runners(node: Node) -> list[Runner]:
    """Those of the stages nearest to the output, looking through shuffles."""
    if isinstance(node, Stage) and not node.runner.traits.shuffles:
        return [node.runner]
    return [runner for child in _children(node) for runner in nearest_runners(child)]


def forgets_rows(node: Node) -> bool:
    """Whether rows wait in a shuffle buffer that the node's state leaves out."""
    if isinstance(node, BufferShuffledExamplesIterable) and node.buffer_size > 1:
        return True
    return not isinstance(node, Stage) and any(map(forgets_rows, _children(node)))


def shuffle_buffers(node: Node) -> list[int]:
    """The buffer size of each ``.shuffle()`` of ``datasets``."""
    return [each.buffer_size for each in walk(node) if isinstance(each, BufferShuffledExamplesIterable)]


def seeds_of(node: Node) -> list[int]:
    """A digest of each seed by which ``shuffle`` and ``interleave_datasets`` order the rows."""
    return [seed_digest(each.generator) for each in walk(node) if hasattr(each, "generator")]


def runs_functions(node: Node) -> bool:
    """Whether the rows pass through a function of the user's, which may be random."""
    is_mapped = any(isinstance(each, MappedExamplesIterable) for each in walk(node))
    return is_mapped or any(runner.traits.runs_function for runner in runners_under(node))


def has_our_steps(node: Node) -> bool:
    """Whether the rows pass through a stage of this library, or through a ``map`` of a template."""
    return any(isinstance(each, Stage) or hasattr(getattr(each, "function", None), "encode_row") for each in walk(node))


def can_be_divided(node: Node) -> bool:
    """Whether its shards together hold the same examples as the whole. ``datasets`` divides a ``skip`` among them."""
    return not any(
        _goes_by_position(each)
        or isinstance(each, CyclingMultiSourcesExamplesIterable)  # each shard would stop by itself
        or getattr(each, "drop_last_batch", False)
        for each in walk(node)
    )


def keeps_rows_apart(node: Node) -> bool:
    """Whether reading it shard by shard gives the same rows as reading it whole."""
    repeats = any(isinstance(each, RepeatExamplesIterable) for each in walk(node))
    return can_be_divided(node) and not repeats and all(each.traits.is_row_by_row for each in runners_under(node))


def may_join_rows(node: Node) -> bool:
    """A batched function may join texts, and lose a remainder in each shard. A filter and a template do not."""
    is_batched = isinstance(node, MappedExamplesIterable) and node.batched
    return is_batched and not isinstance(node, FilteredExamplesIterable) and not hasattr(node.function, "encode_row")


def with_shuffled_shards(node: Node, seed: Sequence[int] | np.random.Generator) -> Node:
    """The node as it is, where a step such as ``take`` has fixed their order."""
    return node if any(map(_goes_by_position, walk(node))) else node.shuffle_data_sources(np.random.default_rng(seed))


def reseeded(node: Node, number: int) -> Node:
    """A copy with the same examples, in which every shuffle and every stage draws other random numbers."""
    if _goes_by_position(node):
        return node
    node = node.shift_rngs(number) if hasattr(node, "shift_rngs") else node
    return _with_children(node, lambda child: reseeded(child, number))


def without_repeat(node: Node) -> tuple[Node, int | None]:
    """One pass of a stream that is repeated as a whole, and the number of passes. None stands for no end."""
    children = _children(node)
    is_whole_stage = isinstance(node, Stage) and not node.runner.traits.is_divisible
    if _goes_by_position(node) or is_whole_stage or len(children) != 1:
        return node, 1
    child, passes = without_repeat(children[0])
    if isinstance(node, RepeatExamplesIterable):
        return child, None if passes is None or node.num_times is None else passes * node.num_times
    return _with_children(node, lambda _: child), passes


def finely_sharded(node: Node, wanted: int) -> Node:
    """The same rows in more shards: about ``wanted`` slices of a ``Dataset``, or what ``reshard`` makes of files."""

    def sliced(node: Node) -> Node:
        if not isinstance(node, ArrowExamplesIterable) or node.generate_tables_fn is not _FROM_DATASETS:
            return _with_children(node, sliced)
        datasets, slices = node.kwargs["shards"], []
        for dataset in datasets:
            count = min(len(dataset), -(-wanted // len(datasets)))
            slices += [dataset.shard(count, index) for index in range(count)] if count > 1 else [dataset]
        return ArrowExamplesIterable(_FROM_DATASETS, {**node.kwargs, "shards": slices})

    if any(map(may_join_rows, walk(node))):
        return node
    node = sliced(node)
    while 2 * node.num_shards < wanted:
        finer = node.reshard_data_sources()
        if finer.num_shards <= node.num_shards:
            break
        node = finer
    # `datasets` takes quadratic time to shuffle a concatenation, unless its parts are single shards.
    return with_nodes(node, lambda each: _Concatenation(_parts_of(each)) if isinstance(each, _Concatenation) else each)


def single_shards(node: Node) -> list[Node]:
    """What ``shard_data_sources`` gives for each shard. Each call of that goes through all shards."""
    children, count = _children(node), node.num_shards
    if count == 1:
        return [node]
    if isinstance(node, _Concatenation):
        return [_Concatenation([part]) for part in _parts_of(node)]
    if isinstance(node, ExamplesIterable | ArrowExamplesIterable):
        return [_changed(node, kwargs=kwargs) for kwargs in _split_gen_kwargs(node.kwargs, count)]
    if len(children) != 1:
        return [node.shard_data_sources(count, index) for index in range(count)]
    shards = enumerate(single_shards(children[0]))
    if isinstance(node, Stage):
        return [_changed(node, ex_iterables=[shard], shards=(*node.shards, count, index)) for index, shard in shards]
    return [_changed(node, ex_iterable=shard) for _, shard in shards]


def beneath_row_by_row_stages(node: Node, change: Callable[[Node], Node]) -> Node:
    """Applies ``change`` to the input of the stages at the top that only convert rows."""
    if isinstance(node, Stage) and node.runner.traits.is_row_by_row:
        return _with_children(node, lambda child: beneath_row_by_row_stages(child, change))
    return change(node)


_FROM_DATASETS = Dataset._generate_tables_from_shards


def _parts_of(concatenation: Node) -> list[Node]:
    return [shard for child in _children(concatenation) for shard in single_shards(child)]


def _changed(node: Node, **changes: object) -> Node:
    node = copy(node)
    vars(node).update(changes)
    return node


def _goes_by_position(node: Node) -> bool:
    """Whether what it does to a row depends on the row's place, so that nothing beneath it may be reordered."""
    return isinstance(node, _BY_POSITION) or bool(getattr(node, "with_indices", False))


def _children(node: Node) -> list[Node]:
    return [node.ex_iterable] if hasattr(node, "ex_iterable") else list(getattr(node, "ex_iterables", ()))


def _with_children(node: Node, change: Callable[[Node], Node]) -> Node:
    node = copy(node)
    if hasattr(node, "ex_iterable"):
        node.ex_iterable = change(node.ex_iterable)
    if hasattr(node, "ex_iterables"):
        node.ex_iterables = [change(child) for child in node.ex_iterables]
    return node


def _copy_tree(node: Node) -> Node:
    return _with_children(node, _copy_tree)
