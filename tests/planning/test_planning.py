import hashlib
import itertools
import random

import numpy as np
import pytest
from helpers import random_lengths

import hf_packing as hp

WHOLE_EXAMPLE_STRATEGIES = ["tight", "bfd", "sequential", "optimal"]


def cases(count):
    for seed in range(count):
        rng = random.Random(seed)
        capacity = rng.choice([1, 2, 7, 16, 100, 300])
        low = rng.randint(1, max(1, capacity // 3))
        lengths = random_lengths(rng.randint(1, 120), rng.randint(low, capacity), seed, low)
        yield lengths, capacity, rng.choice([None, None, 1, 2, 3, 6])


def naive_best_fit(lengths, capacity):
    rooms = []
    for length in sorted(lengths, reverse=True):
        fitting = [i for i, room in enumerate(rooms) if room >= length]
        if fitting:
            rooms[min(fitting, key=rooms.__getitem__)] -= length
        else:
            rooms.append(capacity - length)
    return len(rooms)


def fewest_packs(lengths, capacity, max_examples):
    def search(rest, packs):
        if not rest:
            return len(packs)
        options = [[*packs, [rest[0]]]]
        for i, pack in enumerate(packs):
            if sum(pack) + rest[0] <= capacity and len(pack) != max_examples:
                options.append([*packs[:i], [*pack, rest[0]], *packs[i + 1 :]])
        return min(search(rest[1:], option) for option in options)

    return search(lengths, [])


def martello_toth(lengths, capacity):
    def bound(k):
        alone = [x for x in lengths if x > capacity - k]
        large = [x for x in lengths if capacity / 2 < x <= capacity - k]
        small = [x for x in lengths if k <= x <= capacity / 2]
        return len(alone) + len(large) + max(0, -(-(sum(small) + sum(large) - len(large) * capacity) // capacity))

    return max(map(bound, range(capacity // 2 + 1)))


@pytest.mark.parametrize("strategy", WHOLE_EXAMPLE_STRATEGIES)
def test_each_example_once_within_the_limits(strategy):
    for lengths, capacity, max_examples in cases(120):
        plan = hp.plan_packs(lengths, capacity, strategy=strategy, max_examples=max_examples, seed=3)
        packs = list(plan)
        assert sorted(itertools.chain(*packs)) == list(range(len(lengths)))
        assert all(0 < sum(lengths[i] for i in pack) <= capacity for pack in packs)
        assert max(map(len, packs)) <= (max_examples or capacity)
        assert martello_toth(lengths, capacity) <= plan.lower_bound <= len(plan) == len(packs)


def test_strategies_rank_against_a_naive_best_fit():
    gains = 0
    for lengths, capacity, _ in cases(150):
        bfd, tight, best = (len(hp.plan_packs(lengths, capacity, strategy=s)) for s in ("bfd", "tight", "optimal"))
        assert best <= tight <= bfd == naive_best_fit(lengths, capacity)
        gains += tight < bfd
    assert gains > 10


def test_no_bound_exceeds_the_true_optimum_and_optimal_reaches_it():
    for seed in range(150):
        lengths, max_examples = random_lengths(8, 14, seed, 3), [None, 2, 3][seed % 3]
        plan = hp.plan_packs(lengths, 20, strategy="optimal", max_examples=max_examples)
        assert plan.lower_bound <= fewest_packs(lengths, 20, max_examples) == len(plan)


def test_optimal_proves_more_than_the_simple_bound():
    lengths = random_lengths(3000, 48, shortest=26)
    tight, best = (hp.plan_packs(lengths, 100, strategy=s) for s in ("tight", "optimal"))
    assert tight.lower_bound < best.lower_bound == len(best) < len(tight)


def test_optimal_says_when_it_falls_back():
    lengths = random_lengths(3000, 63_000, shortest=34_000)
    plan = hp.plan_packs(lengths, 131_072, strategy="optimal")
    assert "used 'tight'" in plan.note
    assert list(plan) == list(hp.plan_packs(lengths, 131_072))


def test_sequential_keeps_order():
    assert list(hp.plan_packs([3, 3, 3, 1, 5], 6, strategy="sequential")) == [[0, 1], [2, 3], [4]]


def test_wrap_cuts_and_covers_every_token():
    for lengths, capacity, max_examples in cases(60):
        lengths = [2 * length for length in lengths]
        plan = hp.plan_packs(lengths, capacity, strategy="wrap", max_examples=max_examples)
        pieces = zip(plan.indices, plan.starts, plan.lengths, strict=True)
        tokens = [(i, start + k) for i, start, size in pieces for k in range(size)]
        assert tokens == [(i, k) for i, length in enumerate(lengths) for k in range(length)]
        loads = np.add.reduceat(plan.lengths, plan.offsets[:-1])
        assert loads.max() <= capacity
        assert all(load == capacity or len(pack) == max_examples for load, pack in zip(loads[:-1], plan, strict=False))


def test_a_seed_gives_the_same_plan_on_any_machine():
    plan = hp.plan_packs([1 + (i * 37) % 90 for i in range(500)], 128, seed=7)
    assert hashlib.sha256(repr(list(plan)).encode()).hexdigest()[:12] == "0000959a0420"


@pytest.mark.parametrize(("lengths", "capacity"), [([4] * 40, 8), (list(range(100, 400)), 4096)])
def test_another_seed_gives_other_pack_mates(lengths, capacity):
    first, second = ({tuple(pack) for pack in hp.plan_packs(lengths, capacity, seed=seed)} for seed in (0, 1))
    assert len(first) == len(second)
    assert len(first & second) < len(first) / 2


def test_packs_are_not_longest_first():
    lengths = random_lengths(2000, 100)
    longest = [max(lengths[i] for i in pack) for pack in hp.plan_packs(lengths, 100)]
    assert abs(np.corrcoef(longest, range(len(longest)))[0, 1]) < 0.15


@pytest.mark.parametrize(("longest", "capacity"), [(2000, 2048), (30_000, 131_072), (5, 2**24)])
def test_a_million_lengths(longest, capacity):
    lengths = np.random.default_rng(0).integers(1, longest, 1_000_000)
    plan = hp.plan_packs(lengths, capacity)
    assert (np.bincount(plan.indices) == 1).all()
    assert np.add.reduceat(lengths[plan.indices], plan.offsets[:-1]).max() <= capacity
    assert len(plan) <= plan.lower_bound * 1.001


def test_nothing_to_plan():
    plan = hp.plan_packs([], 8)
    assert (len(plan), list(plan), plan.lower_bound) == (0, [], 0)


@pytest.mark.parametrize(
    ("lengths", "capacity", "options", "message"),
    [
        ([3, 9], 8, {}, "example 1 has 9 tokens"),
        ([3, 0], 8, {}, "entry 1 is 0"),
        ([1.5], 8, {}, "whole numbers"),
        ([1], 0, {}, "max_length must be at least 1"),
        ([1], 8.0, {}, "max_length must be a whole number"),
        ([1], 2**40, {}, "max_length must be at most"),
        ([1], 8, {"strategy": "best"}, "got 'best'"),
        ([1], 8, {"max_examples": 0}, "max_examples"),
        ([1], 8, {"seed": -1}, "seed"),
    ],
)
def test_bad_input(lengths, capacity, options, message):
    with pytest.raises(hp.PackingError, match=message):
        hp.plan_packs(lengths, capacity, **options)


@pytest.mark.parametrize(("longest", "most"), [(500, 4), (660, 3), (330, 6)])
def test_a_limit_on_examples_still_fills_the_packs(longest, most):
    lengths = np.random.RandomState(0).randint(1, longest, 20_000)
    plan = hp.plan_packs(lengths, 1000, max_examples=most)
    assert sorted(plan.indices) == list(range(len(lengths)))
    assert all(len(pack) <= most and lengths[pack].sum() <= 1000 for pack in plan)
    assert len(plan) <= 1.05 * plan.lower_bound < len(hp.plan_packs(lengths, 1000, strategy="bfd", max_examples=most))


def test_a_plan_that_is_sorted_in_parts_is_that_of_planner_1():
    plan = hp.plan_packs(np.random.RandomState(0).randint(1, 65, 150_000), 256)
    assert hashlib.sha256(plan.indices.astype("<i8").tobytes()).hexdigest()[:16] == "a2d9c374abd7c12d"
