"""Putting the interceptors on a model, keeping them there, and taking them off again."""

from functools import partial
from typing import Any

import torch
from transformers import PreTrainedModel

from hf_packing.compat import patches
from hf_packing.compat.torch import is_replica
from hf_packing.core.errors import IsolationError
from hf_packing.training.batches.layout import Batch
from hf_packing.training.isolation.behaviour import Behaviour, Method, Options
from hf_packing.training.isolation.model_parts import is_classifier, path_to_backbone, shifts_labels, unwrap
from hf_packing.training.isolation.patching.calls import Calls
from hf_packing.training.isolation.patching.forwards import Forward, Handler, Interceptor
from hf_packing.training.isolation.patching.layers import rotary_layers_in, run_rotary
from hf_packing.training.isolation.patching.losses import HeadLoss
from hf_packing.training.isolation.patching.mixers import mixers_in, run_mixer
from hf_packing.training.isolation.patching.pairs import PairsHead
from hf_packing.training.isolation.patching.triage import Triage

_ATTRIBUTE = "hf_packing_installation"


class Installation:
    """Prepares a model. It is kept on the model, so copies and pickles are prepared too."""

    def __init__(self, model: PreTrainedModel, behaviour: Behaviour, options: Options | None = None) -> None:
        patches.apply(patches.When.PREPARE)
        self.behaviour = behaviour
        self.options = options or Options(skips_unused=is_classifier(model))
        #: Those that the model's ``PackedCollator`` reads, which a trainer keeps even if that is wrapped.
        self.columns: set[str] = set()
        self.calls: Calls | None = None
        has_pairs = model.config.is_encoder_decoder
        handlers = {model: PairsHead(behaviour.method, HeadLoss(self.options))} if has_pairs else self._handlers(model)
        self.interceptors = [Interceptor(module, handler) for module, handler in handlers.items()]
        setattr(model, _ATTRIBUTE, self)

    def _handlers(self, model: PreTrainedModel) -> dict[torch.nn.Module, Any]:
        behaviour, path = self.behaviour, path_to_backbone(model)
        shifts, triage = shifts_labels(model, behaviour.causal), Triage(behaviour, self.options, path)
        skips = behaviour.skips_untrained and shifts and model.get_output_embeddings() is not None
        self.calls = calls = Calls(triage, HeadLoss(self.options, shifts, skips))
        handlers: dict[torch.nn.Module, Handler] = {}
        for module in path:
            has_head = module.get_output_embeddings() is not None or (module is model and model.base_model is not model)
            is_backbone = module is path[-1]
            handler = calls.run_head if has_head and not is_backbone else partial(calls.run_body, is_backbone)
            handlers[module] = partial(self._run_checked, handler)
        if behaviour.method == Method.LAYERS:
            handlers |= dict.fromkeys(mixers_in(path[-1]), partial(run_mixer, model))
            if triage.rope_limit is not None:
                handlers |= dict.fromkeys(rotary_layers_in(path[-1]), partial(run_rotary, triage.rope_limit))
        return handlers

    def _run_checked(self, handler: Handler, module: torch.nn.Module, forward: Forward, inputs: Batch) -> Any:
        if not all(interceptor.is_in_place() for interceptor in self.interceptors[1:]):
            if is_replica(module):
                raise IsolationError("a layer's forward has been replaced under DataParallel: call hp.prepare again")
            self.restore(start=1)
        return handler(module, forward, inputs)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def restore(self, start: int = 0) -> None:
        """Go in front again wherever a ``forward`` has been replaced, as TRL, Liger and ``use_kernels`` do."""
        for number, interceptor in list(enumerate(self.interceptors))[start:]:
            if interceptor.handler is not None and not interceptor.is_in_place():
                self.interceptors[number] = Interceptor(interceptor.module, interceptor.handler)
                interceptor.handler = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        patches.apply(patches.When.PREPARE)  # this process may have prepared nothing yet
        vars(self).update(state)


def installation_of(model: torch.nn.Module) -> Installation | None:
    installation: Installation | None = vars(unwrap(model)).get(_ATTRIBUTE)
    return installation


def uninstall(model: torch.nn.Module) -> None:
    installation = vars(unwrap(model)).pop(_ATTRIBUTE, None)
    for interceptor in installation.interceptors if installation else ():
        interceptor.remove()
