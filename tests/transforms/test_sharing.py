"""`pack(share_prefixes=True)` and `group_by`."""

import random
from collections import Counter

import pytest
from datasets import Dataset

import hf_packing as hp


def examples_in(pack):
    ids = iter(pack["input_ids"])
    return [tuple(next(ids) for _ in range(length)) for length in pack["seq_lengths"]]


def distinct(examples):
    return len({example[: stop + 1] for example in examples for stop in range(len(example))})


def branching(seed, count=150):
    """Each example goes on from a part of an earlier one. With few tokens, some match further by chance."""
    rng, made = random.Random(seed), [[]]
    for _ in range(count):
        parent = rng.choice(made)
        made.append((parent[: rng.randint(0, len(parent))] + rng.choices(range(1, 5), k=rng.randint(1, 12)))[:40])
    return Dataset.from_dict({"input_ids": made[1:], "group": [f"g{rng.randrange(60)}" for _ in range(count)]})


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("options", [{}, {"max_examples": 5}, {"group_by": "group"}, {"multiple_of": 4}], ids=str)
def test_every_example_once_and_every_limit_kept(kind, seed, options):
    rows = branching(seed)
    packed = kind(rows).pack(48, share_prefixes=True, seed=seed, buffer_size=60, **options)
    packs = [examples_in(pack) for pack in packed]
    assert Counter(example for pack in packs for example in pack) == Counter(map(tuple, rows["input_ids"]))
    assert max(map(distinct, packs)) <= 48 and max(map(len, packs)) <= options.get("max_examples", 150)
    assert len(packs) % options.get("multiple_of", 1) == 0
    report = hp.report(packed)
    assert (report.tokens, report.computed_tokens) == (sum(map(len, rows["input_ids"])), sum(map(distinct, packs)))
    assert report.fill == report.computed_tokens / (48 * len(packs)) and "fewer" in repr(report)
    assert options or len(packs) < len(rows.pack(48))


def test_examples_that_begin_alike_find_each_other():
    prompts = [[n] * 300 for n in range(1, 21)]
    ids = [[*prompt, answer] for answer in range(30, 38) for prompt in prompts]
    packed = Dataset.from_dict({"input_ids": ids}).pack(616, share_prefixes=True)
    assert [len(lengths) for lengths in packed["seq_lengths"]] == [16] * 10 and hp.report(packed).fill == 1


def test_examples_with_nothing_in_common_pack_as_tightly_as_ever():
    rng = random.Random(0)
    rows = Dataset.from_dict({"input_ids": [rng.choices(range(50), k=rng.randint(50, 400)) for _ in range(1000)]})
    assert len(rows.pack(512, share_prefixes=True)) <= 1.005 * len(rows.pack(512))


def test_copies_in_a_pack_are_bounded():
    packed = Dataset.from_dict({"input_ids": [[1] * 8] * 200}).pack(8, share_prefixes=True)
    assert [len(ids) // 8 for ids in packed["input_ids"]] == [64, 64, 64, 8]


@pytest.mark.parametrize("share", [False, True])
def test_a_group_shares_a_pack_if_it_fits(kind, share):
    rng = random.Random(0)
    groups = [number for number in range(80) for _ in range(rng.randint(1, 6))] + [99] * 30
    rows = Dataset.from_dict({"input_ids": [rng.choices(range(99), k=rng.randint(3, 10)) for _ in groups], "g": groups})
    packs = list(kind(rows).pack(64, group_by="g", share_prefixes=share, buffer_size=25))
    packs_of_group = Counter(group for pack in packs for group in set(pack["g"]))
    assert packs_of_group.pop(99) > 1 and set(packs_of_group.values()) == {1}
    assert sorted(group for pack in packs for group in pack["g"]) == groups


def test_a_stream_resumes_exactly():
    def stream():
        return branching(0).to_iterable_dataset().pack(48, share_prefixes=True, group_by="group", buffer_size=40)

    whole, first = list(stream()), stream()
    for count, _ in enumerate(first, start=1):
        resumed = stream()
        resumed.load_state_dict(first.state_dict())
        assert list(resumed) == whole[count:]


def test_the_cache_tells_the_options_apart(tmp_path):
    branching(0).save_to_disk(tmp_path)
    rows = Dataset.load_from_disk(tmp_path)
    ways = [{}, {"share_prefixes": True}, {"group_by": "group"}]
    files = [[rows.pack(48, **way).cache_files[0]["filename"] for way in ways] for _ in range(2)]
    assert files[0] == files[1] and len(set(files[0])) == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"share_prefixes": True, "strategy": "wrap"}, "strategy='tight'"),
        ({"share_prefixes": True, "max_target_length": 8}, "causal models"),
        ({"group_by": "topic"}, "group_by names 'topic'"),
        ({"group_by": ["group"]}, "one column"),
        ({"group_by": "group"}, "row 1: it has no value"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(hp.PackingError, match=message):
        Dataset.from_dict({"input_ids": [[1], [2]], "group": ["a", None]}).pack(8, **options)
