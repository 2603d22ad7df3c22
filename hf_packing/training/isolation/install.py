"""Attaching a way of keeping examples apart to a model, and taking it off again."""

from dataclasses import dataclass, field

import torch
from transformers import PreTrainedModel

from hf_packing.core import columns as c
from hf_packing.training.isolation.behaviour import Behaviour, Method, Options
from hf_packing.training.isolation.calls import PackedCalls, PlainIds
from hf_packing.training.isolation.forwards import Intercepted, Interceptor, intercept, release
from hf_packing.training.isolation.heads import is_classifier, shifts_labels
from hf_packing.training.isolation.losses import HeadLoss, TrainedStates
from hf_packing.training.isolation.mixers import Mixer, mixers_in
from hf_packing.training.isolation.parts import path_to_backbone
from hf_packing.training.isolation.per_example import PerExampleHead
from hf_packing.training.isolation.seq2seq import PackedPairs
from hf_packing.training.isolation.triage import Triage

_ATTRIBUTE = "hf_packing_installation"


@dataclass
class Installation:
    """What was done to a model. It is kept on the model, so copies and pickles have it too."""

    behaviour: Behaviour
    options: Options
    forwards: list[tuple[torch.nn.Module, Intercepted]] = field(default_factory=list)
    attributes: list[str] = field(default_factory=list)


def installation_of(model: PreTrainedModel) -> Installation | None:
    installation: Installation | None = vars(model).get(_ATTRIBUTE)
    return installation


def install(model: PreTrainedModel, behaviour: Behaviour, options: Options | None = None) -> Installation:
    installation = Installation(behaviour, options or Options())
    per_example = [PerExampleHead(behaviour, installation.options)] if is_classifier(model) else []
    if model.config.is_encoder_decoder:
        # Trainer keeps the columns that the signature names, so packs that miss the collator are noticed.
        names = (c.SEQ_LENGTHS, c.TARGET_SEQ_LENGTHS)
        pairs: list[Interceptor] = [HeadLoss(False, False, installation.options), PackedPairs(behaviour.method)]
        installation.forwards.append((model, intercept(model, [*per_example] or pairs, names)))
        installation.attributes = [] if per_example else ["takes_packed_pairs", "accepts_loss_kwargs"]
    else:
        path = path_to_backbone(model)
        shifts = shifts_labels(model, behaviour.causal)
        skips = behaviour.skips_untrained and shifts and model.get_output_embeddings() is not None
        loss = HeadLoss(shifts, skips, installation.options)
        triage = Triage(behaviour, installation.options, path)
        for module in path:
            calls = PackedCalls(triage, module, is_outermost=module is model)
            if module is model:  # `calls` must see the labels before `loss` exchanges them
                function = intercept(module, [*per_example, calls, loss], (c.LOSS_WEIGHTS,))
            else:
                function = intercept(module, [TrainedStates(), calls])
            installation.forwards.append((module, function))
        if behaviour.unprepared == "mask":  # version 1 gave these plain ids, which a program may embed by itself
            embeddings = model.get_input_embeddings()
            installation.forwards.append((embeddings, intercept(embeddings, [PlainIds()])))
        if behaviour.method == Method.LAYERS:
            installation.forwards += [(mixer, intercept(mixer, [Mixer()])) for mixer in mixers_in(path[-1])]
    for name in installation.attributes:
        setattr(model, name, True)
    setattr(model, _ATTRIBUTE, installation)
    return installation


def uninstall(model: PreTrainedModel) -> None:
    installation = vars(model).pop(_ATTRIBUTE, None)
    if installation is None:
        return
    for module, function in reversed(installation.forwards):
        release(module, function)
    for name in installation.attributes:
        delattr(model, name)
