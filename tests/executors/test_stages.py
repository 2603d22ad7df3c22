"""The contract of a stream's stage, shown on a job with two inputs."""

import json
from contextlib import ExitStack, closing

import pyarrow as pa
import pytest
from datasets import Dataset, Features, Value
from datasets.distributed import split_dataset_by_node
from helpers import assert_resumes

import hf_packing as hp
from hf_packing.compat.stage import Traits
from hf_packing.executors.stream.convert import as_batch
from hf_packing.executors.stream.reader import Reader
from hf_packing.executors.stream.stage import Job, stream_of


class Alternate(Job):
    """Three rows of each input in turn."""

    def steps(self, context, checkpoint):
        positions = json.loads(checkpoint["position"]) if checkpoint else [None] * len(context.inputs)
        with ExitStack() as stack:
            readers = [
                stack.enter_context(closing(Reader(*pair))) for pair in zip(context.inputs, positions, strict=True)
            ]
            while True:
                position = json.dumps([reader.place() for reader in readers])
                chunks = [chunk for chunk in (reader.read(3) for reader in readers) if len(chunk)]
                if not chunks:
                    return
                yield pa.Table.from_batches([as_batch(chunk, ["n"]) for chunk in chunks]), {"position": position}


def numbers(start, stop):
    return Dataset.from_dict({"n": range(start, stop)}).to_iterable_dataset(2)


def alternating(*inputs):
    return stream_of(inputs, lambda: Alternate(Features(n=Value("int64")), {"transform": "alternate"}), Traits())


def test_a_stage_with_two_inputs_resumes_and_is_sharded():
    def make():
        return alternating(numbers(0, 8), numbers(100, 104).map(dict))

    assert [row["n"] for row in assert_resumes(make)] == [0, 1, 2, 100, 101, 102, 3, 4, 5, 103, 6, 7]
    ranks = [[row["n"] for row in split_dataset_by_node(make(), rank, 2)] for rank in range(2)]
    assert ranks == [[0, 1, 2, 100, 101, 3], [4, 5, 6, 102, 103, 7]]


def test_inputs_that_are_split_in_different_ways():
    with pytest.raises(hp.SetupError, match="split among ranks in different ways"):
        alternating(numbers(0, 8), split_dataset_by_node(numbers(0, 8), 0, 2))
