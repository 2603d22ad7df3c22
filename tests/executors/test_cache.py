import signal
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pytest
from datasets import Dataset
from helpers import examples_of, finish, loses_data, numbered, on_disk, random_lengths, run_python, start_python

import hf_packing as hp
from hf_packing.executors.dataset.cache import Caching
from hf_packing.executors.dataset.grouping import _group
from hf_packing.executors.sampling import cached_sample
from hf_packing.transforms.pack import Packer, PackOptions, PlanOptions


@pytest.fixture
def rows(tmp_path):
    return on_disk(numbered(random_lengths(300, 40, shortest=2), labels=True), tmp_path / "rows")


def file_of(dataset):
    (entry,) = dataset.cache_files
    return Path(entry["filename"])


def identity(dataset):
    return file_of(dataset), file_of(dataset).stat().st_mtime_ns


@loses_data
def test_a_second_call_reads_the_cache(rows):
    first = rows.pack(32)
    written = identity(first)
    second = rows.pack(32, num_proc=2, desc="other")
    assert identity(second) == written and second._fingerprint == first._fingerprint
    assert hp.report(second) == hp.report(first) and hp.report(first).dropped["too_long"] > 0
    assert identity(rows.pack(32, load_from_cache_file=False)) != written


@loses_data
def test_options_and_data_change_the_fingerprint(rows):
    results = [
        rows.pack(32),
        rows.pack(33),
        rows.pack(32, seed=1),
        rows.shuffle(0).pack(32),
        rows.pack(32, max_examples=2),
    ]
    assert len({file_of(result) for result in results}) == len(results)


def test_caching_options_give_the_same_rows(rows, tmp_path):
    expected = rows.pack(64).to_dict()
    in_memory = rows.pack(64, keep_in_memory=True, num_proc=3, writer_batch_size=5)
    assert in_memory.to_dict() == expected and not in_memory.cache_files
    named = tmp_path / "new" / "packs.arrow"
    assert file_of(rows.pack(50, cache_file_name=named)) == named
    assert rows.pack(64, cache_file_name=named).to_dict() == expected, "the file of other options was trusted"
    with pytest.raises(TypeError, match="batched"):
        rows.pack(64, batched=True)


@pytest.mark.parametrize("bytes_past_a_batch", [0, 4, 100])
def test_a_cache_that_was_cut_short_is_made_again(rows, tmp_path, bytes_past_a_batch):
    whole = rows.pack(64, writer_batch_size=4)
    content = file_of(whole).read_bytes()
    source = pa.BufferReader(content)
    assert len(pa.ipc.open_stream(source).read_next_batch()) < len(whole)
    cut = tmp_path / "cut.arrow"
    cut.write_bytes(content[: source.tell() + bytes_past_a_batch])
    assert rows.pack(64, cache_file_name=cut).to_dict() == whole.to_dict()


def test_disable_caching(rows):
    datasets.disable_caching()
    try:
        assert file_of(rows.pack(64)).parent != file_of(rows).parent
    finally:
        datasets.enable_caching()


PACK_FROM_DISK = """
    import os, resource, signal, sys, time, datasets, hf_packing as hp
    from hf_packing.transforms.pack import Packer
    rows, mode, plan, build = datasets.load_from_disk(sys.argv[1]), sys.argv[2], Packer.plan, Packer.build
    calls = []

    def slow_plan(self, examples, *rest):
        if len(examples):
            print("planned")
            time.sleep(2)
        return plan(self, examples, *rest)

    def fatal_build(*arguments):
        calls.append(1)
        if len(calls) == 10:
            os.kill(os.getpid(), signal.SIGKILL)
        return build(*arguments)

    if mode == "slow":
        Packer.plan = slow_plan
    elif mode == "killed":
        Packer.build = fatal_build
    else:
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
    print(len(rows.pack(64, writer_batch_size=4)))
"""


def test_ranks_that_ask_together_plan_once(rows):
    outputs = [finish(p) for p in [start_python(PACK_FROM_DISK, file_of(rows).parent, "slow") for _ in range(3)]]
    assert sum("planned" in output for output in outputs) == 1
    assert {output.split()[-1] for output in outputs} == {str(len(rows.pack(64)))}


@pytest.mark.parametrize("mode", ["killed", "disk full"])
def test_a_failed_write_leaves_nothing_to_trust(rows, mode):
    folder = file_of(rows).parent
    process = start_python(PACK_FROM_DISK, folder, mode)
    _, errors = process.communicate()
    assert process.returncode == -signal.SIGKILL if mode == "killed" else "File too large" in errors
    assert not list(folder.glob("cache-*.arrow"))
    assert sorted(examples_of(rows.pack(64))) == list(rows["input_ids"])
    assert not list(folder.glob("*.incomplete"))


def test_more_than_two_billion_tokens():
    """The chunks share one buffer, so the test needs little memory, unless a column is combined."""
    chunk = pa.ListArray.from_arrays(np.arange(0, 2**24 + 1, 2**12, dtype=np.int32), np.arange(2**24, dtype=np.int32))
    rows = Dataset(pa.table({"input_ids": pa.chunked_array([chunk] * 130)}), fingerprint="huge")
    packer = Packer.for_sample(cached_sample(rows), PackOptions(PlanOptions(2**13), position_ids=False))
    firsts, tokens = [], 0
    for table in _group(rows, packer, packer.options.flat(), Caching()).tables:
        values = table["input_ids"].chunk(0).values.to_numpy().reshape(-1, 2**12)
        assert (values[:, -1] - values[:, 0] == 2**12 - 1).all()
        firsts.append(values[:, 0].copy())
        tokens += values.size
    assert tokens == 130 * 2**24 > 2**31
    assert (np.bincount(np.concatenate(firsts) // 2**12) == 130).all()


def test_the_heap_follows_rows_not_tokens(tmp_path):
    code = """
        import sys, tracemalloc, datasets, pyarrow, hf_packing
        rows = datasets.load_from_disk(sys.argv[1])
        tracemalloc.start()
        assert len(rows.pack(8192)) > 1000
        print(tracemalloc.get_traced_memory()[1] + pyarrow.default_memory_pool().max_memory())
    """
    peaks = []
    for length in (2000, 8000):
        ids = pa.ListArray.from_arrays(np.arange(5001, dtype=np.int32) * length, np.ones(5000 * length, np.int32))
        on_disk(Dataset(pa.table({"input_ids": ids}), fingerprint="rows"), tmp_path / str(length))
        peaks.append(int(run_python(code, tmp_path / str(length))))
    assert peaks[1] < 1.5 * peaks[0] and peaks[1] < 5000 * 8000 * 4 / 2


def test_a_row_past_the_limit_is_refused():
    ids = pa.ListArray.from_arrays([0, 2**28 + 1], np.zeros(2**28 + 1, np.int8))
    with pytest.raises(hp.DataError, match="the limit for a row is 268,435,456"):
        Dataset(pa.table({"input_ids": ids}), fingerprint="long").pack(8, overflow="split")
