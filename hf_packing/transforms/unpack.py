"""``unpack``: one row per example again."""

from typing import Any

import pyarrow as pa
from datasets import Dataset, Features, IterableDataset, List

from hf_packing.tables.unpack import PER_EXAMPLE, PER_PACK, column_roles, unpacked_table
from hf_packing.transforms.cache import Caching, Output, cached
from hf_packing.transforms.dispatch import AnyDataset, dispatch
from hf_packing.transforms.reader import Chunk, as_batch
from hf_packing.transforms.rowwise import ChunkJob
from hf_packing.transforms.sampling import SAMPLE_ROWS, Sample, cached_sample, stream_sample, stream_with_job

_PACKS_AT_A_TIME = 64


def unpack(packed: AnyDataset, **caching: Any) -> AnyDataset:
    """One row per example, in the order of the packs. A first label that ``pack`` masked stays -100."""

    def on_dataset(rows: Dataset, cache: Caching) -> Dataset:
        def make() -> Output:
            unpacker = _Unpacker(cached_sample(rows))
            chunks = rows.with_format("arrow").iter(_PACKS_AT_A_TIME)
            return Output(unpacker.features, (unpacker(chunk, 0) for chunk in chunks))

        return cached(rows, "unpack", {}, cache, make)

    def on_stream(rows: IterableDataset) -> IterableDataset:
        def job() -> ChunkJob:
            unpacker = _Unpacker(stream_sample(rows, SAMPLE_ROWS))
            return ChunkJob(unpacker.features, {"transform": "unpack"}, unpacker, None)

        return stream_with_job(rows, job)

    return dispatch(packed, on_dataset, on_stream, caching)


class _Unpacker:
    def __init__(self, sample: Sample) -> None:
        self.roles = column_roles(sample.batch)
        self.source = sample.features
        self.features = Features()
        for name, role in self.roles.items():
            feature = sample.features[name]
            self.features[name] = (
                feature if role == PER_PACK else feature.feature if role == PER_EXAMPLE else List(feature.feature)
            )

    def __call__(self, chunk: Chunk, first_row: int) -> pa.Table:
        return unpacked_table(as_batch(chunk, self.source, self.source), self.roles)
