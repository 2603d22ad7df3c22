"""A step's plan holds each item once, in passes that fit, and level on the ranks."""

import numpy as np
import pytest

from hf_packing.planning.dealing import deal
from hf_packing.planning.step_costs import Form, Item, PassCosts
from hf_packing.planning.steps import plan_step


def distinct(sequences):
    return len({tuple(ids[:stop]) for ids in sequences for stop in range(1, len(ids) + 1)})


def computed(items, form, shares):
    sequences = [ids.tolist() for item in items for ids in item.sequences]
    if form == Form.PADDED:
        return len(sequences) * max(map(len, sequences))
    return distinct(sequences) if shares else sum(map(len, sequences))


def completions(rng, prompts, each, prompt=(200, 600), answer=(20, 80)):
    starts = [rng.integers(1000, size=rng.integers(*prompt)) for _ in range(prompts)]
    rows = [np.append(start, rng.integers(1000, size=rng.integers(*answer))) for start in starts for _ in range(each)]
    return [Item([rows[number]]) for number in rng.permutation(len(rows))]


@pytest.mark.parametrize("form", Form)
@pytest.mark.parametrize("shares", [True, False])
def test_each_item_is_in_one_pass_that_fits(form, shares):
    rng = np.random.default_rng(0)
    for _ in range(120):
        rows, kinds = rng.integers(1, 3), rng.integers(1, 4)
        items = [
            Item([rng.integers(2, size=rng.integers(1, 14)) for _ in range(rows)], rng.integers(9), rng.integers(kinds))
            for _ in range(rng.integers(1, 40))
        ]
        ranks, limit = int(rng.choice([1, 2, 3, 8])), int(rng.integers(1, 90))
        plan = plan_step(items, ranks, limit, form, shares)
        passes = [numbers for own in plan.passes for numbers in own]
        assert len(plan.passes) == ranks and len(set(map(len, plan.passes))) == 1
        assert sorted(np.concatenate(passes)) == list(range(len(items)))
        assert all(map(len, passes)) or max(map(len, passes)) == 1  # idle only if nothing can be divided
        for members in ([items[number] for number in numbers] for numbers in passes if len(numbers) > 1):
            assert computed(members, form, shares) <= limit
            assert form == Form.PADDED or sum(item.trained for item in members) <= limit
            assert len({item.kind for item in members}) == 1


def test_the_cost_of_any_choice_counts_each_prefix_once():
    rng = np.random.default_rng(1)
    items = [Item([rng.integers(2, size=rng.integers(1, 9))]) for _ in range(33)]
    costs = PassCosts(items, Form.PACKED, True)
    for _ in range(100):
        members = np.flatnonzero(rng.random(33) < 0.3)
        expected = computed([items[number] for number in costs.order[members]], Form.PACKED, True)
        assert costs.cost(members) == pytest.approx(expected, rel=1e-3)


def test_the_completions_of_a_prompt_stay_together():
    items = completions(np.random.default_rng(0), 8, 8)
    (passes,) = plan_step(items, 1, 2500).passes
    tokens = sum(computed([items[number] for number in numbers], Form.PACKED, True) for numbers in passes)
    assert len(passes) <= 5 and tokens <= 1.1 * computed(items, Form.PACKED, True)


def test_a_first_try_that_cuts_prompts_adds_no_needless_pass():
    items = [Item([np.append(np.full(40, prompt), np.full(5, 9 + tail))]) for prompt in range(4) for tail in range(6)]
    assert len(plan_step(items, 1, 100).passes[0]) == 4


@pytest.mark.parametrize(("ranks", "each"), [(2, 8), (8, 8), (64, 8), (64, 32)])
def test_the_ranks_are_level(ranks, each):
    rng = np.random.default_rng(ranks)
    lengths = np.minimum(rng.lognormal(6, 0.7, ranks * each).astype(int) + 1, 2048)
    items = [Item([rng.integers(1000, size=length)]) for length in lengths]
    tokens = [lengths[np.concatenate(own)].sum() for own in plan_step(items, ranks, 4 * 2048).passes]
    assert max(tokens) <= 1.03 * np.mean(tokens)


def test_prompts_are_cut_to_level_the_ranks():
    costs = plan_step(completions(np.random.default_rng(0), 5, 16), 2, 10_000).costs.sum(axis=1)
    assert costs.max() <= 1.03 * costs.mean()


def test_dealing_levels_batches_that_differ():
    costs = np.random.default_rng(0).integers(100, 2000, 16 * 8)
    dealt = deal(costs, 16)
    assert sorted(dealt.ravel()) == list(range(len(costs)))
    assert costs[dealt].sum(axis=1).max() <= 1.01 * costs.sum() / 16
