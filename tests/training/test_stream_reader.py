"""All ranks read one stream, and go on from one state on any number of ranks. Threads stand for the ranks."""

import itertools
import json
import pickle
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
from datasets import Dataset, Image, IterableDataset, List, concatenate_datasets
from helpers import CHATML, chat, examples_of, jsonl, numbered, random_lengths, word_tokenizer
from vision import byte_tokenizer, picture, processor_for

import hf_packing as hp
from hf_packing.executors.stream import shared_sources
from hf_packing.executors.stream.reader import as_text
from hf_packing.training.feeds.ranks import Ranks
from hf_packing.training.feeds.stream_reader import StreamReader

ROWS = numbered(random_lengths(240, 9, shortest=2))
THREAD = threading.local()


@dataclass(frozen=True)
class Threads(Ranks):
    barrier: threading.Barrier = None
    board: list = None

    def gather(self, value):
        self.board[self.rank] = pickle.dumps(value)
        self.barrier.wait()
        values = list(map(pickle.loads, self.board))
        self.barrier.wait()
        return values

    poll = gather

    def exchange(self, parcels):
        return [sent[self.rank] for sent in self.gather(parcels)]


def read(stream, ranks, state=None, steps=None, size=5, epochs=1):
    """The rows of each step on all ranks, and the state after them."""
    barrier, board = threading.Barrier(ranks, timeout=60), [None] * ranks

    def run(rank):
        THREAD.rank = rank
        try:
            reader = StreamReader(stream, Threads(rank, ranks, barrier=barrier, board=board))
            if state is not None:
                reader.resume(enumerate(map(json.loads, state)), len(state))
            every = (rows for epoch in range(reader.epoch, epochs) for rows in reader.steps(epoch, size))
            return list(itertools.islice(every, steps)), as_text(reader.position)
        except threading.BrokenBarrierError:
            return None
        except Exception:
            barrier.abort()
            raise

    with ThreadPoolExecutor(ranks) as pool:
        results = list(pool.map(run, range(ranks)))
    steps = zip(*(rows for rows, _ in results), strict=True)
    return [list(itertools.chain(*step)) for step in steps], [position for _, position in results]


def ids_in(steps):
    rows = [row for step in steps for row in step]
    return [tuple(ids) for ids in (examples_of(rows) if "seq_lengths" in rows[0] else [r["input_ids"] for r in rows])]


def shards(*edges):
    return concatenate_datasets([ROWS.select(range(*pair)).to_iterable_dataset() for pair in itertools.pairwise(edges)])


def rows_of(parts):
    for part in parts:
        yield from ({"input_ids": ids} for ids in part)


def generated(count):
    """Unlike a Dataset's, its shards are not cut finer."""
    ids = list(ROWS["input_ids"])
    return IterableDataset.from_generator(rows_of, gen_kwargs={"parts": [ids[n::count] for n in range(count)]})


def two_sources(shares=None, change=lambda rows: rows, **options):
    sources = {"a": change(shards(0, 3, 35, 40)), "b": change(shards(40, 240))}
    return hp.mix(sources, shares or {"a": 1, "b": 1}, **options)


@pytest.fixture(autouse=True)
def short_rounds(monkeypatch):
    monkeypatch.setattr(shared_sources, "_ROWS", 24)
    monkeypatch.setattr("hf_packing.executors.stream.mixing.CHUNK_ROWS", 30)


ONCE = {"max_passes": 1}
STREAMS = {
    "rows": lambda: shards(0, 7, 100, 110, 200, 240),
    "packs": lambda: shards(0, 7, 100, 110, 200, 240).pack(20, buffer_size=16),
    "one shard": lambda: shards(0, 240).pack(20, buffer_size=16),
    "shuffled": lambda: hp.shuffle(generated(6), buffer_size=20, open_shards=3).pack(20, buffer_size=16),
    "mixture": lambda: two_sources(**ONCE).pack(20, buffer_size=16),
    "mapped mixture": lambda: two_sources(change=lambda rows: rows.map(dict).filter(bool), **ONCE),
    "batched mixture": lambda: two_sources(change=lambda rows: rows.map(dict, batched=True, batch_size=7), **ONCE),
    "shuffled source": lambda: hp.mix({"a": hp.shuffle(generated(6), buffer_size=9)}, {"a": 1}, **ONCE),
    "shuffled mixture": lambda: hp.shuffle(two_sources(**ONCE), buffer_size=20),
    "their shuffle": lambda: two_sources(**ONCE).shuffle(seed=0, buffer_size=9).pack(20, buffer_size=16),
    "nested": lambda: hp.mix({"x": two_sources(**ONCE)}, {"x": 1}, **ONCE),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", STREAMS)
def test_a_pass_that_moves_between_numbers_of_ranks_loses_and_repeats_nothing(name):
    stream, state, steps = STREAMS[name]().repeat(2), None, []
    for ranks, count in [(2, 3), (3, 4), (1, 2), (4, 40), (2, None)]:
        more, state = read(stream, ranks, state, count, epochs=2)
        steps += more
    found, expected = ids_in(steps), sorted(map(tuple, ROWS["input_ids"]))
    assert [sorted(found[start : start + 240]) for start in range(0, len(found), 240)] == [expected] * 4
    assert sum(len(step) != 5 for step in steps) <= 4


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ["packs", "mapped mixture"])
def test_on_the_same_ranks_a_resume_is_exact_also_after_a_move(name):
    moved = read(STREAMS[name](), 3, steps=2)[1]
    head, state = read(STREAMS[name](), 2, moved, steps=3)
    assert head + read(STREAMS[name](), 2, state)[0] == read(STREAMS[name](), 2, moved)[0]


def test_a_mixture_keeps_its_shares_its_passes_and_its_order_on_any_ranks():
    schedule = {0: {"a": 3, "b": 1}, 1000: {"a": 1, "b": 3}}
    steps, _ = read(two_sources(schedule, total_tokens=2500), 3)
    tokens, seen = Counter(), {"a": [], "b": []}
    for row in itertools.chain(*steps):
        tokens[row["mixed_from"]] += len(row["input_ids"])
        seen[row["mixed_from"]].append(tuple(row["input_ids"]))
        assert abs(tokens["a"] - 0.75 * min(tokens.total(), 1000) - 0.25 * max(0, tokens.total() - 1000)) <= 9
    assert 2500 <= tokens.total() < 2509
    passes = [seen["a"][start : start + 40] for start in range(0, len(seen["a"]), 40)]
    assert len(passes) > 4 and all(len(set(each)) == len(each) for each in passes) and passes[1] != passes[2]
    head, state = read(two_sources(schedule, total_tokens=2500), 3, steps=20)
    for ranks in (1, 2, 4):
        assert head + read(two_sources(schedule, total_tokens=2500), ranks, state)[0] == steps


def test_rows_that_are_held_out_stay_out():
    splits = two_sources(test_size=5)
    held = {tuple(row["input_ids"]) for name in ("test_a", "test_b") for row in splits[name]}
    assert len(held) == 10 and set(ids_in(read(splits["train"], 3)[0])) == set(map(tuple, ROWS["input_ids"])) - held


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("method", ["map", "encode"])
@pytest.mark.parametrize("files", [1, 2, 6])
def test_each_rank_reads_and_encodes_its_share(method, files):
    readers, encoders = Counter(), Counter()

    def lines(starts):
        for number in (number for start in starts for number in range(start, 1200, files)):
            readers[getattr(THREAD, "rank", None)] += 1
            yield {"number": number}

    def encode(row):
        encoders[getattr(THREAD, "rank", None)] += 1
        return {"input_ids": [row["number"]] * 2}

    with pytest.MonkeyPatch.context() as patch:  # the counters cannot be fingerprinted
        patch.setattr("datasets.builder.Hasher.hash", lambda value: "0")
        source = IterableDataset.from_generator(lines, gen_kwargs={"starts": list(range(files))})
    steps, _ = read(hp.mix({"a": getattr(source, method)(encode)}, {"a": 1}), 3, size=50)
    assert sorted(ids[0] for ids in ids_in(steps)) == list(range(1200))
    assert [encoders[rank] for rank in range(3)] == [400] * 3
    assert sum(readers[rank] > 300 for rank in range(3)) == min(files, 3)


def texts(**options):
    rows = Dataset.from_dict({"text": ["a" * (1 + n % 7) + "b" * (n % 5) for n in range(90)]}).to_iterable_dataset()
    num_proc = options.pop("num_proc", None)
    rows = rows.filter(lambda row: len(row["text"]) > 8) if num_proc else rows  # some slices keep no row
    return hp.encode(rows, hp.TextTemplate(word_tokenizer("ab"), **options), num_proc=num_proc)


@pytest.mark.parametrize("num_proc", [None, 2])
def test_sources_of_one_shard_give_the_rows_of_one_process(num_proc):
    stream = hp.mix({"a": texts(num_proc=num_proc), "b": texts()}, {"a": 1, "b": 3})
    head, state = read(stream, 2, steps=3)  # one thread goes on, since it forks
    assert list(itertools.chain(*head, *read(stream, 1, state)[0])) == list(stream)


def test_a_mixture_that_has_changed_is_refused():
    def mixed(rows):
        return hp.mix({"a": rows}, {"a": 1})

    state = read(mixed(texts()), 2, steps=14)[1]
    with pytest.raises(hp.SetupError, match="max_length"):
        read(mixed(texts(max_length=30)), 3, state)
    state = read(mixed(ROWS.to_iterable_dataset(2)), 2, steps=20)[1]
    edited = ROWS.map(lambda row, number: {"input_ids": [1, 1]} if number == 130 else row, with_indices=True)
    with pytest.raises(hp.SetupError, match="other rows"):
        read(mixed(edited.to_iterable_dataset(2)), 3, state)
    with pytest.raises(hp.SetupError, match="other steps"):
        read(ROWS.to_iterable_dataset(), 2, state)


@pytest.mark.parametrize("method", ["map", "encode"])
@pytest.mark.parametrize("loader", ["ours", "theirs", "images"])
def test_templates_on_single_files_give_the_rows_of_one_process(tmp_path, method, loader):
    def source(name):
        chats = [chat(f"{name} {n}", "a" * (n % 5)) if n % 9 else {"messages": []} for n in range(50)]
        if loader == "images":
            chats = [row | {"images": [{"bytes": picture(4, 4, n), "path": None}]} for n, row in enumerate(chats)]
            rows = Dataset.from_list(chats).cast_column("images", List(Image())).to_iterable_dataset()
            return getattr(rows, method)(hp.ChatTemplate(processor_for("llava")))
        (path := tmp_path / f"{name}.jsonl").write_text(jsonl(chats))
        rows = hp.load_rows(path, streaming=True) if loader == "ours" else IterableDataset.from_json(str(path))
        tokenizer = byte_tokenizer(["<|im_start|>", "<|im_end|>"], eos_token="<|im_end|>")
        return getattr(rows, method)(hp.ChatTemplate(tokenizer, chat_template=CHATML), **options)

    options = {"batched": True} if (method, loader) == ("map", "theirs") else {}
    stream = hp.mix({"a": source("a"), "b": source("b")}, {"a": 1, "b": 2})
    head, state = read(stream, 2, steps=14)
    assert list(itertools.chain(*head, *read(stream, 3, state)[0])) == list(stream)
