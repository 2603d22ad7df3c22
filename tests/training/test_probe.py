"""What a model does is known by running it: from the table, or from a probe."""

import json
import re
from pathlib import Path

import model_table
import pytest
import torch
import transformers
from models import CONFIGS, examples, one_by_one, packed_step, tiny

import hf_packing as hp
from hf_packing.training.isolation.patching.install import installation_of
from hf_packing.training.isolation.probing import table

HEADER, *ENTRIES = map(json.loads, Path(table.__file__).with_name("models.jsonl").read_text().splitlines())
SPREAD = ["llama", "gemma3", "gpt_oss", "deepseek_v3", "llama4_text", "falcon", "mpt", "qwen3_5", "qwen3_next"]
SPREAD += ["lfm2", "mamba", "mamba2", "bamba", "jamba", "falcon_h1", "nemotron_h", "granitemoehybrid", "zamba2"]
SPREAD += ["recurrent_gemma", "rwkv", "xlm-roberta", "mpnet", "fnet", "marian", "t5gemma", "m2m_100", "qwen2_vl"]
SPREAD += ["mllama", "opt"]


@pytest.mark.parametrize("case", [case for case in model_table.all_cases() if case.model_type in SPREAD], ids=str)
def test_a_spread_of_the_table_holds(case):
    result = model_table.run(case)
    assert result.verdict == "equal", result.detail
    # Another release may rename a layer or a setting, but not change what the docs say of the type.
    is_same_release = HEADER["transformers"] == table.release_of_transformers()
    names = list(result.entry) if is_same_release else ["model_type", "behaviour"]
    assert [result.entry[name] for name in names] in [[entry[name] for name in names] for entry in ENTRIES]


def test_the_page_lists_the_table():
    page = (Path(hp.__file__).parent.parent / "docs/models.md").read_text()
    assert {entry["model_type"].removesuffix("_text_model") for entry in ENTRIES} <= set(re.findall(r"[\w.-]+", page))


@pytest.fixture
def probed(monkeypatch):
    """The models that have been probed."""
    models, probe = [], table.probe
    monkeypatch.setattr(table, "probe", lambda model, methods: models.append(model) or probe(model, methods))
    monkeypatch.setattr(table, "release_of_transformers", lambda: HEADER["transformers"])
    return models


def test_a_model_in_the_table_is_not_run(probed):
    for name in ("llama", "qwen2", "mamba2", "qwen3_5_text", "t5", "modernbert"):
        hp.PackedCollator(tiny(name))
    assert probed == []


def test_another_switch_or_release_is_probed(probed, monkeypatch):
    both_ways = tiny("llama", is_causal=False)
    assert not installation_of(hp.prepare(both_ways)).behaviour.causal
    monkeypatch.setattr(table, "release_of_transformers", lambda: "99.0")
    later = hp.prepare(tiny("llama"))
    assert probed == [both_ways, later]


class Plain(transformers.LlamaModel):
    pass


class DropsArguments(transformers.LlamaModel):
    def forward(self, input_ids, attention_mask=None, **ignored):
        return super().forward(input_ids, attention_mask)


class Recurrent(transformers.LlamaModel):
    """Its new layer starts at zero, so at first it leaks only through the gradients."""

    def __init__(self, config):
        super().__init__(config)
        self.memory, self.gate = torch.nn.GRU(32, 32, batch_first=True), torch.nn.Parameter(torch.zeros(32))

    def forward(self, input_ids=None, **options):
        outputs = super().forward(input_ids, **options)
        outputs.last_hidden_state = outputs.last_hidden_state + self.gate * self.memory(outputs.last_hidden_state)[0]
        return outputs


class Noisy(transformers.LlamaModel):
    def forward(self, input_ids=None, **options):
        outputs = super().forward(input_ids, **options)
        outputs.last_hidden_state = outputs.last_hidden_state + torch.randn_like(outputs.last_hidden_state)
        return outputs


def with_backbone(backbone):
    model = tiny("llama")
    model.model = backbone(model.config)
    return model


@pytest.mark.parametrize("backbone", [Plain, DropsArguments, Recurrent])
def test_a_users_subclass_is_probed_once_and_works(backbone, probed):
    model, rows = with_backbone(backbone), examples()
    expected, weights = one_by_one(model, rows, shifted=True)[1:], [w.clone() for w in model.parameters()]
    random_state = torch.get_rng_state()
    batch = [hp.PackedCollator(model) for _ in range(2)][1](list(rows.pack(40)))
    assert probed == [model] and model.training and torch.equal(random_state, torch.get_rng_state())
    assert all(map(torch.equal, weights, model.parameters()))
    torch.testing.assert_close(packed_step(model, batch), expected, atol=1e-4, rtol=1e-4)


def test_a_bare_subclass_is_verified():
    model = Plain(transformers.LlamaConfig(**CONFIGS["llama"]))
    assert hp.verify(model, examples().pack(40)).gradient_difference < 1e-4


def test_a_model_that_no_method_suits_is_refused():
    model = with_backbone(Noisy)
    with pytest.raises(hp.IsolationError, match=r"come out differently.*bucket"):
        hp.prepare(model)
    assert all("forward" not in vars(module) for module in model.modules())


def test_a_model_without_weights_is_probed_through_a_miniature(probed):
    with torch.device("meta"):
        model = Plain(transformers.LlamaConfig())
    assert installation_of(hp.prepare(model)).behaviour.method == "layers"
    assert type(probed[0]) is Plain and probed[0].num_parameters() < 100_000
