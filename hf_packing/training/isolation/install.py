"""Attaching a way of keeping examples apart to a model, and taking it off again."""

from dataclasses import dataclass, field

import torch
from transformers import PreTrainedModel

from hf_packing.core import columns as c
from hf_packing.training.isolation.behaviour import Behaviour, Method
from hf_packing.training.isolation.calls import PackedCalls
from hf_packing.training.isolation.forwards import Intercepted, intercept, release
from hf_packing.training.isolation.mixers import Mixer, mixers_in
from hf_packing.training.isolation.parts import path_to_backbone
from hf_packing.training.isolation.seq2seq import PackedPairs

_ATTRIBUTE = "hf_packing_installation"


@dataclass
class Installation:
    """What was done to a model. It is kept on the model, so copies and pickles have it too."""

    behaviour: Behaviour
    forwards: list[tuple[torch.nn.Module, Intercepted]] = field(default_factory=list)
    attributes: list[str] = field(default_factory=list)


def installation_of(model: PreTrainedModel) -> Installation | None:
    installation: Installation | None = vars(model).get(_ATTRIBUTE)
    return installation


def install(model: PreTrainedModel, behaviour: Behaviour) -> None:
    installation = Installation(behaviour)
    if model.config.is_encoder_decoder:
        # Trainer keeps the columns that the signature names, so packs that miss the collator are noticed.
        boundaries = (c.SEQ_LENGTHS, c.TARGET_SEQ_LENGTHS)
        installation.forwards.append((model, intercept(model, PackedPairs(behaviour.method), boundaries)))
        installation.attributes = ["takes_packed_pairs", "accepts_loss_kwargs"]
    else:
        path = path_to_backbone(model)
        mixers = list(mixers_in(path[-1])) if behaviour.method == Method.LAYERS else []
        for module in path:
            calls = PackedCalls(behaviour, path[-1], bool(mixers), is_backbone=module is path[-1])
            installation.forwards.append((module, intercept(module, calls)))
        installation.forwards += [(mixer, intercept(mixer, Mixer())) for mixer in mixers]
    for name in installation.attributes:
        setattr(model, name, True)
    setattr(model, _ATTRIBUTE, installation)


def uninstall(model: PreTrainedModel) -> None:
    installation = vars(model).pop(_ATTRIBUTE, None)
    if installation is None:
        return
    for module, function in reversed(installation.forwards):
        release(module, function)
    for name in installation.attributes:
        delattr(model, name)
