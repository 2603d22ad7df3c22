"""What holds for every strategy, budget and executor, on seeded random rows."""

import itertools
import random

import pytest
from datasets import Dataset, IterableDataset
from helpers import assert_resumes, examples_of, loses_data

import hf_packing as hp
from hf_packing.executors.ray.cluster import connected
from hf_packing.planning.plan import STRATEGIES

LENGTH = 24
BUDGETS = {
    "tokens": {},
    "examples": {"max_examples": 3},
    "target": {"max_target_length": 12},
    "columns": {"limits": {"marks": 4, "pictures": 3}},
    "bundles": {"max_examples": 4},
    "all": {"max_examples": 3, "max_target_length": 12, "limits": {"marks": 5}},
}
ONLY_BY_LENGTH = ("wrap", "optimal")
CASES = [
    (strategy, budget, executor)
    for strategy, budget, executor in itertools.product(STRATEGIES, BUDGETS, ["dataset", "arrow", "dicts", "ray"])
    if strategy not in ONLY_BY_LENGTH or budget in ("tokens", "examples")
    if executor != "ray" or strategy not in ("sequential", "wrap")
]


def random_rows(budget, seed):
    """No token occurs twice. Some rows are empty, and some are over a limit."""
    rng, tokens, rows = random.Random(seed), itertools.count(1), []
    for _ in range(rng.randint(40, 70)):
        lengths = [rng.choice([0, 30, *range(2, 14)])]
        if budget == "bundles":
            lengths = [rng.randint(2, 9) for _ in range(rng.randint(1, 3))]
        ids = list(itertools.islice(tokens, sum(lengths)))
        row = {"input_ids": ids, "labels": ids, "marks": [int(rng.random() < 0.25) for _ in ids]}
        if "max_target_length" in BUDGETS[budget]:
            row["labels"] = list(itertools.islice(tokens, rng.randint(1, 13)))
        if budget == "bundles":
            row |= {"seq_lengths": lengths, "bundle_sizes": [len(lengths)]}
        rows.append(row | {"pictures": rng.choice([0, 0, 0, 1, 2, 4])})
    return rows


def costs(row, budget):
    """Of a row that goes in, or of a pack, under each limit, with that limit."""
    options = BUDGETS[budget]
    pictures = row.get("pictures", 0)
    by_column = {"marks": sum(row["marks"]), "pictures": sum(pictures) if isinstance(pictures, list) else pictures}
    yield len(row["input_ids"]), LENGTH
    yield len(row.get("seq_lengths", [1])), options.get("max_examples", LENGTH)
    yield len(row["labels"]), options.get("max_target_length", LENGTH)
    yield from ((by_column[name], limit) for name, limit in options.get("limits", {}).items())


def fits(row, budget):
    return all(cost <= limit for cost, limit in costs(row, budget))


def bundles_of(row):
    examples = iter(examples_of([{"seq_lengths": [len(row["input_ids"])], **row}]))
    sizes = row.get("bundle_sizes") or [1] * len(row.get("seq_lengths", [1]))
    return [list(itertools.islice(examples, size)) for size in sizes]


def stream_of(rows, executor):
    if executor == "arrow":
        return Dataset.from_list(rows).to_iterable_dataset(2)
    return IterableDataset.from_generator(lambda: (dict(row) for row in rows))


@pytest.fixture(scope="module")
def ray():
    with connected(None, num_cpus=2) as ray:
        yield ray


@loses_data
@pytest.mark.parametrize(("strategy", "budget", "executor"), CASES)
def test_the_laws(strategy, budget, executor, request, tmp_path):
    for seed in range(1 if executor == "ray" else 4):
        rows, options = random_rows(budget, seed), {"strategy": strategy, "seed": seed, **BUDGETS[budget]}
        if executor == "ray":
            source = request.getfixturevalue("ray").data.from_arrow(Dataset.from_list(rows).data.table)
            hp.pack_on_ray(source, None, LENGTH, tmp_path / "out", block_rows=15, **options)
            packed = hp.load_packed(tmp_path / "out", split="train")
        elif executor == "dataset":
            packed = Dataset.from_list(rows).pack(LENGTH, multiple_of=1 + seed % 2, **options)
        else:
            options["buffer_size"] = [4, 9, 20, 1000][seed]
            packed = stream_of(rows, executor).pack(LENGTH, **options)
        packs, report = list(packed), hp.report(packed)

        # No limit is passed.
        assert all(fits(pack, budget) for pack in packs)

        # Nothing is lost but what is counted, and nothing comes twice.
        usable = [row for row in rows if row["input_ids"] and (strategy == "wrap" or fits(row, budget))]
        found = [bundle for pack in packs for bundle in bundles_of(pack)]
        expected = [bundle for row in usable for bundle in bundles_of(row)]
        if strategy == "wrap":
            assert [t for pack in packs for t in pack["input_ids"]] == [t for row in usable for t in row["input_ids"]]
        else:
            assert (found if strategy == "sequential" else sorted(found)) == expected
        lost = sum(len(row.get("bundle_sizes") or row.get("seq_lengths", [1])) for row in rows if row not in usable)
        assert (report.rows, sum(report.dropped.values()), report.packs) == (len(rows), lost, len(packs))

        # Every other column stays with its tokens.
        marks = {token: mark for row in rows for token, mark in zip(row["input_ids"], row["marks"], strict=True)}
        assert all(pack["marks"] == [marks[token] for token in pack["input_ids"]] for pack in packs)
        if "max_target_length" in options:
            targets = examples_of(packs, "labels", "target_seq_lengths")
            assert sorted(zip(examples_of(packs), targets, strict=True)) == [
                (row["input_ids"], row["labels"]) for row in usable
            ]

        # A resumed run is the unbroken run.
        if executor in ("arrow", "dicts") and seed == 1:
            make = lambda: stream_of(rows, executor).pack(LENGTH, **options)  # noqa: B023, E731
            assert assert_resumes(make, every=5) == packs
