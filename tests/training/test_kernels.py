"""What the host works out for attention. `test_simulated_device.py` has the kernels themselves."""

import random

import numpy as np
import pytest
import torch
from models import examples, one_by_one, tiny
from transformers import masking_utils

import hf_packing as hp
from hf_packing.training.batches.layout import Layout
from hf_packing.training.isolation.attention.rectangles import Rectangles
from hf_packing.training.isolation.attention.rules import ALL, NO_SHORTCUT, Reach, reach_of
from hf_packing.training.isolation.attention.tree import Prefixes, PrefixTree
from hf_packing.training.isolation.groups import take_copies
from hf_packing.training.isolation.patching.savings import key_cost

NO_BLOCKS = masking_utils.blockwise_overlay(-torch.ones(1, 12))


@pytest.mark.parametrize(
    ("rule", "reach"),
    [
        (masking_utils.causal_mask_function, (ALL, 0)),
        (masking_utils.or_masks(masking_utils.causal_mask_function, NO_BLOCKS), (ALL, 0)),
        (masking_utils.bidirectional_mask_function, (ALL, ALL)),
        (masking_utils.sliding_window_causal_mask_function(4), (3, 0)),
        (masking_utils.sliding_window_bidirectional_mask_function(4), (4, 4)),
    ],
)
def test_a_plain_rule_is_what_its_reach_says(rule, reach):
    places, found = torch.arange(12), reach_of(rule, 4)
    sees = [each(0, 0, places[:, None], places).expand(12, 12) for each in (rule, found.sees)]
    assert found == reach and torch.equal(*sees)


@pytest.mark.parametrize(
    "rule",
    [
        masking_utils.sliding_window_causal_mask_function(5),
        masking_utils.chunked_causal_mask_function(4, torch.zeros(1)),
        masking_utils.or_masks(masking_utils.causal_mask_function, masking_utils.blockwise_overlay(torch.ones(1, 9))),
        lambda row, head, query, key: key <= query,
    ],
)
def test_no_other_rule_has_a_reach(rule):
    assert reach_of(rule, 4) is None


@pytest.mark.parametrize("on_cpu", [True, False])
@pytest.mark.parametrize("seed", range(20))
def test_rectangles_give_what_one_mask_for_the_whole_tree_gives(seed, on_cpu):
    rng, rows = random.Random(seed), [[0]]
    for _ in range(rng.randint(1, 12)):
        rows.append(rng.choice(rows)[: rng.randint(0, 300)] + rng.choices(range(3), k=rng.choice([1, 2, 9, 200])))
    layout, cpu = Layout.of_one_row(np.array(list(map(len, rows)))), torch.device("cpu")
    tree = PrefixTree(Prefixes(layout, np.concatenate(rows), layout.positions(0).numpy().ravel()), cpu)
    states, rule = torch.randn(3, len(tree), 1, 4), Reach(rng.choice([ALL, 5]), 0).sees

    def attend(query, key, value, rule):
        sizes = {"batch_size": len(query), "q_length": query.shape[2], "kv_length": key.shape[2]}
        mask = masking_utils.sdpa_mask(**sizes, **NO_SHORTCUT, mask_function=rule)
        return torch.nn.functional.scaled_dot_product_attention(query, key, value, mask).transpose(1, 2)

    rectangles = Rectangles(tree.spans, on_cpu, limit=None)
    found = [
        attend(*parts, rectangles.rule_for(n, rule, True, cpu)) for n, parts in enumerate(rectangles.split(states))
    ]
    expected = attend(*states[:, None].transpose(2, 3), tree.on_paths(rule, cpu))[0]
    torch.testing.assert_close(rectangles.join(found), expected)
    assert on_cpu or len(found) <= 8


@pytest.mark.parametrize("has_peers", [False, True])
@pytest.mark.parametrize("name", ["qwen3_5_text", "bloom"])
def test_a_filler_is_one_token_and_only_for_peers(monkeypatch, name, has_peers):
    monkeypatch.setattr("hf_packing.training.isolation.groups.has_peers", lambda: has_peers)
    model, tokens = tiny(name), []
    batch = hp.PackedCollator(model)([{"input_ids": [5 + place % 90 for place in range(512)]}])
    first = model.transformer.word_embeddings if name == "bloom" else model.model.layers[0].linear_attn.out_proj
    first.register_forward_pre_hook(lambda _, inputs: tokens.append(inputs[0].shape[:2].numel()))
    model(**batch)
    assert tokens == [512, *[1] * 3 * has_peers]


def test_many_copies_gradients_add_up_in_half_precision():
    prompt = torch.ones(1, 2, dtype=torch.bfloat16, requires_grad=True)
    take_copies(prompt, torch.zeros(1024, dtype=torch.long)).sum().backward()
    assert prompt.grad.tolist() == [[1024, 1024]]


def test_gathering_a_key_costs_less_in_a_wide_model_whose_kernel_takes_grouped_heads():
    def cost(attention="sdpa", **sizes):
        with torch.device("meta"):
            model = tiny("llama", attention, num_attention_heads=32, **sizes).bfloat16()
        return key_cost(model.model, torch.device("xpu"))

    grouped = {"hidden_size": 4096, "num_key_value_heads": 8}
    assert cost(**grouped) == cost("eager", **grouped) / 4 < 0.05 < cost(hidden_size=768, num_key_value_heads=32)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention():
    """Forward only and not compiled, which is what a CPU offers quickly."""
    model, rows = tiny("mistral", "flex_attention"), examples()
    expected = one_by_one(tiny("mistral"), rows, shifted=True)[1]
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        assert model(**hp.PackedCollator(model)(list(rows.pack(40)))).loss.item() == pytest.approx(expected, abs=1e-4)
