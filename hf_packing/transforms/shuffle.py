"""``shuffle``: a random order that a stream can resume."""

from datasets import Dataset, IterableDataset

from hf_packing.compat.nodes import beneath_row_by_row_stages, finely_sharded, keeps_rows_apart, source_of, stream_like
from hf_packing.compat.stage import Node, Stage, Traits
from hf_packing.core.errors import check_int
from hf_packing.executors.dataset.cache import Caching
from hf_packing.executors.dispatch import AnyDataset, dispatch
from hf_packing.executors.stream.shuffling import ShuffleJob
from hf_packing.executors.stream.stage import JobRunner

_SHARDS_WANTED = 256


def shuffle(dataset: AnyDataset, seed: int = 0, *, buffer_size: int = 10_000, open_shards: int = 32) -> AnyDataset:
    """The rows in a random order, which changes with the epoch. Unlike ``.shuffle()``, a stream resumes exactly.

    A stream is cut into as many shards as its format allows. ``open_shards`` of them are read side by side, in a
    random order, and each ``buffer_size`` rows are permuted. It warns if that cannot mix the stream well.
    A ``Dataset`` is permuted whole.
    """
    options = {
        "seed": check_int("seed", seed, minimum=0),
        "buffer_size": check_int("buffer_size", buffer_size),
        "open_shards": check_int("open_shards", open_shards),
    }

    def on_dataset(rows: Dataset, cache: Caching) -> Dataset:
        return rows.shuffle(seed=options["seed"])

    def shuffled(node: Node) -> Node:
        node = finely_sharded(node, _SHARDS_WANTED) if keeps_rows_apart(node) else node
        gives_tables = bool(node.iter_arrow and node.features)
        job = ShuffleJob(node.features, options, node, gives_tables)
        return Stage([node], JobRunner(job, Traits(is_seeded=True, shuffles=True, gives_tables=gives_tables)))

    def on_stream(rows: IterableDataset) -> IterableDataset:
        # Shuffled before it is encoded, a stream needs one set of encoding processes and not one for each open shard.
        return stream_like(rows, beneath_row_by_row_stages(source_of(rows), shuffled))

    return dispatch(dataset, on_dataset, on_stream, {})
