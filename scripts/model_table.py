"""Runs a tiny model of each type in transformers, packed and unpacked, and writes the table of models and its page.

`python scripts/model_table.py` takes some minutes. With names of types, it only prints their results.
"""

import argparse
import copy
import json
import logging
import random
import textwrap
import warnings
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from multiprocessing import get_context
from pathlib import Path

import torch
import transformers
from model_settings import VARIANTS, config_for
from transformers.models.auto import modeling_auto

import hf_packing as hp
from hf_packing.training.isolation.behaviour import Behaviour, Method
from hf_packing.training.isolation.patching.install import Installation
from hf_packing.training.isolation.probing import table
from hf_packing.training.isolation.probing.miniature import miniature
from hf_packing.training.isolation.probing.probe import probe
from hf_packing.training.isolation.probing.running import as_in_training

ROOT = Path(__file__).parent.parent
TOLERANCE = 1e-4
HEADS = {
    "CausalLM": ("Causal language models", modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    "MaskedLM": ("Masked language models", modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES),
    "Seq2SeqLM": ("Sequence-to-sequence models", modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES),
    "ImageTextToText": ("Vision-language models, on text", modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES),
}
EQUAL, DIFFERENT, REFUSED, NOT_BUILT = "equal", "different", "refused", "not built"


@dataclass(frozen=True)
class Case:
    """A type of model, with a head, and with settings of its own if `variant` names some."""

    model_type: str
    head: str
    variant: str = ""

    @property
    def name(self) -> str:
        return f"{self.model_type} ({self.variant})" if self.variant else self.model_type

    def build(self) -> transformers.PreTrainedModel:
        auto = getattr(transformers, f"AutoModelFor{self.head}")
        config = config_for(self.model_type, self.head, self.variant)
        model = miniature(config, lambda config: auto.from_config(copy.deepcopy(config)))
        generator = torch.Generator().manual_seed(0)
        for weight in model.parameters():  # so that no layer is switched off by starting at zero
            weight.data += 0.02 * torch.randn(weight.shape, generator=generator)
        return model


@dataclass(frozen=True)
class Result:
    """What became of a case."""

    case: Case
    verdict: str
    entry: table.Entry | None = None
    detail: str = ""


def all_cases() -> list[Case]:
    plain = [Case(model_type, head) for head, (_, types) in HEADS.items() for model_type in types]
    return plain + [replace(case, variant=name) for case in plain for name in VARIANTS.get(case.model_type, ())]


def run(case: Case) -> Result:
    """On the model's default attention, which is sdpa where it has that, and on eager."""
    try:
        default = case.build()
        models = [default, type(default)(_with_eager(default.config)).float().eval()]
        models[1].load_state_dict(default.state_dict())
        examples = _examples(default)
        expected = [_one_by_one(model, examples) for model in models]
    except Exception as error:
        return Result(case, NOT_BUILT, detail=repr(error))
    try:
        behaviour = _weakest([probe(model) for model in models])
        entry, errors = table.entry_for(default, behaviour), []
        for model, (loss, gradients) in zip(models, expected, strict=True):
            Installation(model, behaviour)
            found_loss, found_gradients = _packed(model, examples)
            errors += [abs(found_loss / loss - 1), float((found_gradients - gradients).norm() / gradients.norm())]
    except hp.IsolationError as error:
        return Result(case, REFUSED, detail=str(error))
    except Exception as error:
        return Result(case, DIFFERENT, detail=repr(error))
    if all(error <= TOLERANCE for error in errors):
        return Result(case, EQUAL, entry, f"{max(errors):.1g}")
    return Result(case, DIFFERENT, detail=str(errors))


def _with_eager(config: transformers.PreTrainedConfig) -> transformers.PreTrainedConfig:
    config = copy.deepcopy(config)
    config._attn_implementation = "eager"
    return config


def _weakest(behaviours: list[Behaviour]) -> Behaviour:
    slowest = max(behaviours, key=lambda behaviour: list(Method).index(behaviour.method))
    facts = ("finds_examples", "shares_prefixes", "counts_left_padding", "skips_untrained")
    unsure = [name for name in facts if len({getattr(behaviour, name) for behaviour in behaviours}) > 1]
    return replace(slowest, **{name: getattr(Behaviour, name) for name in unsure})


def _examples(model: transformers.PreTrainedModel) -> list[dict[str, list[int]]]:
    rng = random.Random(1)
    vocabulary = range(10, min(getattr(model.config.get_text_config(), "vocab_size", None) or 100, 100))
    examples = []
    opening = rng.choices(vocabulary, k=7)  # for a model that shares prefixes
    for length, shared in [(17, 7), (5, 0), (10, 7), (3, 0), (21, 5), (8, 0)]:
        ids = opening[:shared] + rng.choices(vocabulary, k=length - shared)
        target_length = rng.randint(3, 14) if model.config.is_encoder_decoder else length
        labels = rng.choices(vocabulary, k=target_length)
        examples.append(
            {"input_ids": ids, "labels": labels if model.config.is_encoder_decoder else [-100, *labels[1:]]}
        )
    return examples


def _one_by_one(model: transformers.PreTrainedModel, examples: list[dict]) -> tuple[float, torch.Tensor]:
    counts = [sum(label != -100 for label in example["labels"]) for example in examples]
    losses = [model(**{name: torch.tensor([ids]) for name, ids in example.items()}).loss for example in examples]
    return _backward(model, sum(loss * count for loss, count in zip(losses, counts, strict=True)) / sum(counts))


def _packed(model: transformers.PreTrainedModel, examples: list[dict]) -> tuple[float, torch.Tensor]:
    """Two packs of unequal length, and with the layers checkpointed if the model can do that."""
    rows = []
    for pack in (examples[:4], examples[4:]):
        row = {name: [token for example in pack for token in example[name]] for name in ("input_ids", "labels")}
        row["seq_lengths"] = [len(example["input_ids"]) for example in pack]
        if model.config.is_encoder_decoder:
            row["target_seq_lengths"] = [len(example["labels"]) for example in pack]
        rows.append(row)
    if model.supports_gradient_checkpointing:
        model.activation_checkpointing_enable({"use_reentrant": False})
    with as_in_training(model):
        return _backward(model, model(**hp.PackedCollator(model)(rows)).loss)


def _backward(model: transformers.PreTrainedModel, loss: torch.Tensor) -> tuple[float, torch.Tensor]:
    model.zero_grad()
    loss.backward()
    gradients = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in model.parameters()]
    return loss.item(), torch.cat([gradient.flatten() for gradient in gradients])


def write_table(results: list[Result]) -> None:
    lines = sorted({json.dumps(result.entry) for result in results if result.entry})
    header = json.dumps({"transformers": table.release_of_transformers()})
    Path(table.__file__).with_name("models.jsonl").write_text("\n".join([header, *lines]) + "\n")


def write_page(results: list[Result]) -> None:
    """Replaces what follows the heading "Results"."""
    page = ROOT / "docs/models.md"
    kinds = [*Method, DIFFERENT, REFUSED, NOT_BUILT]
    summary = ["| Head | " + " | ".join(kinds) + " | Equal, of those built |", "| --- " * (len(kinds) + 2) + "|"]
    lists = []
    for head, (title, _) in HEADS.items():
        names = defaultdict(list)
        for result in (result for result in results if result.case.head == head):
            names[result.entry["behaviour"]["method"] if result.entry else result.verdict].append(result.case.name)
        equal = sum(len(names[method]) for method in Method)
        built = equal + len(names[DIFFERENT]) + len(names[REFUSED])
        counts = " | ".join(str(len(names[kind])) for kind in kinds)
        summary.append(f"| {title} | {counts} | {equal} of {built} |")
        lists += [f"### {title}"]
        lists += [
            _wrapped(f"**{kind.capitalize()}:** " + ", ".join(sorted(names[kind]))) for kind in kinds if names[kind]
        ]
    versions = f"With transformers {transformers.__version__} and torch {torch.__version__}."
    parts = [page.read_text().split("## Results")[0] + "## Results", versions, "\n".join(summary), *lists]
    page.write_text("\n\n".join(parts) + "\n")


def _wrapped(text: str) -> str:
    return textwrap.fill(text, 120, break_on_hyphens=False)


def _quiet() -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    torch.set_num_threads(1)


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("types", nargs="*")
    types = options.parse_args().types
    cases, results = [case for case in all_cases() if not types or case.model_type in types], []
    with ProcessPoolExecutor(mp_context=get_context("spawn"), initializer=_quiet) as pool:
        for result in pool.map(run, cases):
            found = result.entry and " ".join(map(str, result.entry["behaviour"].values()))
            print(result.verdict, result.case.name, result.case.head, found or "", result.detail[:300], flush=True)
            results.append(result)
    if not types:
        write_table(results)
        write_page(results)


if __name__ == "__main__":
    main()
