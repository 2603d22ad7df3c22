"""The table of models that have been run, and the probe for those that it does not hold."""

import dataclasses
import json
import re
from functools import cache
from importlib.resources import files
from typing import Any, TypedDict

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel

from hf_packing.compat.transformers import with_default_attention
from hf_packing.core.errors import SetupError
from hf_packing.training.isolation.behaviour import Behaviour, Method
from hf_packing.training.isolation.model_parts import is_whole, own_class, path_to_backbone, text_config_of
from hf_packing.training.isolation.probing.miniature import layer_classes, miniature
from hf_packing.training.isolation.probing.probe import CannotRun, probe

#: Packages whose layers work on each token by itself, but for those in ``_MIXING``.
_TOKENWISE = ("torch.", "transformers.activations", "transformers.integrations", "peft.", "bitsandbytes.", "liger_")
_MIXING = (torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.RNNBase, torch.nn.MultiheadAttention)
#: Settings that have no bearing on which tokens meet.
_HARMLESS = re.compile(
    r"tie_.*|use_cache|(attention|mlp)_bias|output_.*|return_dict|.*dtype|.*_act|.*activation.*|problem_type"
    r"|transformers_version|gradient_checkpointing"
)


class Entry(TypedDict):
    """One model that was run. It speaks for those with the same switches and no other kinds of layer."""

    model_type: str
    switches: list[str]
    layers: list[str]
    behaviour: dict[str, Any]


def entry_for(model: PreTrainedModel, behaviour: Behaviour) -> Entry:
    return Entry(
        model_type=model.config.model_type,
        behaviour=dataclasses.asdict(behaviour),
        switches=_switches(text_config_of(model)),
        layers=sorted(_layers(model)),
    )


def behaviour_of(model: PreTrainedModel) -> Behaviour:
    """From the table if it holds this very model, or else from a probe. The model need not have weights."""
    _, entries = _table()
    relatives = [entry for entry in entries if entry["model_type"] == model.config.model_type]
    layers, switches = _layers(model), _switches(text_config_of(model))
    alike = [entry for entry in relatives if layers <= set(entry["layers"])]
    same = [entry for entry in alike if entry["switches"] == switches]
    if same and is_listed(model):
        return _behaviour(same[0])
    # A probe's examples are short, so it cannot see what the table's tiny windows and chunks have shown.
    methods = list(Method)
    fastest = min((methods.index(_behaviour(entry).method) for entry in relatives), default=0)
    try:
        found = _probe_somehow(model, methods[fastest:])
    except SetupError:
        if not same:
            raise
        return _behaviour(same[0])
    if relatives and not any(_behaviour(entry).finds_examples for entry in relatives):
        return dataclasses.replace(found, finds_examples=False)
    return found


def is_listed(model: PreTrainedModel) -> bool:
    """Whether its class is transformers' own, from the release that the table describes."""
    return _table()[0] == release_of_transformers() and _is_from_transformers(type(model))


def release_of_transformers() -> str:
    return ".".join(transformers.__version__.split(".")[:2])


@cache
def _table() -> tuple[str, list[Entry]]:
    header, *entries = map(json.loads, files(__package__).joinpath("models.jsonl").read_text().splitlines())
    return header["transformers"], entries


def _behaviour(entry: Entry) -> Behaviour:
    stored = Behaviour(**entry["behaviour"])
    return dataclasses.replace(stored, method=Method(stored.method))


def _probe_somehow(model: PreTrainedModel, methods: list[Method]) -> Behaviour:
    """The model itself where it can run. Without weights, sharded, or with a kernel for a GPU, its miniature."""
    if all(map(is_whole, model.parameters())):
        try:
            return probe(model, methods)
        except CannotRun:
            pass
    return probe(miniature(with_default_attention(model.config), own_class(type(model))), methods)


def _is_from_transformers(module_class: type) -> bool:
    return own_class(module_class).__module__.startswith("transformers.")


def _layers(model: PreTrainedModel) -> set[str]:
    """The kinds of layer that tokens go through before the head."""
    path = [model] if model.config.is_encoder_decoder else path_to_backbone(model)
    classes = {own_class(found) for found in layer_classes(path[-1]) | set(map(type, path[1:]))}
    names = {
        found.__name__ if _is_from_transformers(found) else f"{found.__module__}.{found.__name__}"
        for found in classes
        if issubclass(found, _MIXING) or not found.__module__.startswith(_TOKENWISE)
    }
    return names | set(getattr(text_config_of(model), "layer_types", None) or ())


def _switches(config: PreTrainedConfig) -> list[str]:
    """The settings that are true or that name a choice."""
    names = [field.name for field in dataclasses.fields(config) if not _HARMLESS.fullmatch(field.name)]
    values = {name: vars(config).get(name) for name in sorted(names)}
    switches = [name for name, value in values.items() if value is True]
    switches += [f"{name}={value}" for name, value in values.items() if isinstance(value, str)]
    return switches if getattr(config, "is_causal", True) else [*switches, "is_causal=False"]
