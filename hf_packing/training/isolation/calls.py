"""What a prepared decoder or encoder does with a call: tell packs from ordinary batches, and keep examples apart."""

from typing import Any

import torch
from transformers import AttentionMaskInterface, PreTrainedModel

from hf_packing.compat.torch import compiling_one_graph, is_replica
from hf_packing.compat.transformers import attention_implementation, checkpoints_reentrantly
from hf_packing.core import columns as c
from hf_packing.core.errors import IsolationError
from hf_packing.core.ragged import Ints
from hf_packing.planning.like_lengths import like_lengths
from hf_packing.training.collators.rows import Batch
from hf_packing.training.isolation.attention import PackedCall, running, running_call
from hf_packing.training.isolation.behaviour import Behaviour, Method
from hf_packing.training.isolation.forwards import Forward
from hf_packing.training.isolation.kernels import FLASH_ARGUMENTS
from hf_packing.training.isolation.layout import CALLS, Layout, PaddedGroups, segments_of
from hf_packing.training.isolation.mixers import LAYOUT
from hf_packing.training.isolation.repad import call_in_groups
from hf_packing.training.isolation.tensors import PackedIds, plain

_CACHES = ("cache", "past_key_values", "cache_params")
ITEMS = "num_items_in_batch"


class PackedCalls:
    """In front of the model, its backbone, and any model between them. Trainers call each of these directly."""

    def __init__(self, behaviour: Behaviour, backbone: PreTrainedModel, has_mixers: bool, is_backbone: bool) -> None:
        self.behaviour = behaviour
        self.config = backbone.config
        self.has_mixers = has_mixers
        self.is_backbone = is_backbone

    def wants(self, inputs: Batch) -> bool:
        if inputs.get(c.POSITION_IDS) is None:
            return self._outer_call() is not None
        return True

    def __call__(self, module: PreTrainedModel, forward: Forward, inputs: Batch) -> Any:
        call = self._outer_call() or self._new_call(module, inputs)
        if call is None:
            return forward(**inputs)
        if isinstance(inputs.get(c.INPUT_IDS), PackedIds):
            inputs[c.INPUT_IDS] = plain(inputs[c.INPUT_IDS])
        if torch.is_tensor(inputs.get(ITEMS)):  # a step with no trained token would divide zero by zero
            inputs[ITEMS] = plain(torch.where(inputs[ITEMS] > 0, inputs[ITEMS], 1))
        if getattr(inputs.get(c.ATTENTION_MASK), "ndim", None) == 2:
            inputs[c.ATTENTION_MASK] = None
        if self.behaviour.causal:
            inputs["use_cache"] = False
        if self.is_backbone and self._method() != Method.LAYERS:
            with running(None):
                return self._run_on_rows(module, forward, inputs, call.layout)
        if self.is_backbone:
            inputs = self._for_the_layers(inputs, call)
        with running(call):
            return forward(**inputs)

    def _outer_call(self) -> PackedCall | None:
        call = running_call()
        return call if call is not None and call.config is self.config else None

    def _method(self) -> Method:
        if self.behaviour.method == Method.LAYERS and attention_implementation(self.config) not in _MASK_BUILDERS:
            return Method.PADDED  # the user's own attention function, which transformers gives no mask
        return self.behaviour.method

    def _new_call(self, module: PreTrainedModel, inputs: Batch) -> PackedCall | None:
        """None for an ordinary batch."""
        positions, mask = inputs[c.POSITION_IDS], inputs.get(c.ATTENTION_MASK)
        tokens = inputs.get(c.INPUT_IDS) if inputs.get("inputs_embeds") is None else inputs["inputs_embeds"]
        has_own_mask = mask is not None and getattr(mask, "ndim", None) != 2
        if tokens is None or positions.ndim != 2 or has_own_mask or any(inputs.get(n) is not None for n in _CACHES):
            return None
        _check_flash_boundaries(module, inputs, tokens)
        positions = positions.expand(len(tokens), -1)
        implementation = attention_implementation(self.config)
        if compiling_one_graph():  # the values cannot be looked at, but a mask for whole rows is right for any
            is_right_as_it_is = self.behaviour.unprepared == "positions" or "flash" in implementation
            if mask is not None or (is_right_as_it_is and not isinstance(tokens, PackedIds)):
                return None
            return PackedCall(self.config, positions, segments_of(positions), whole=True)
        real = None if mask is None else mask != 0
        if not isinstance(tokens, PackedIds) and not self._is_packed(positions, real, inputs):
            return None
        by_example = implementation in ("sdpa", "eager") and not inputs.get("output_attentions")
        whole = self._method() == Method.LAYERS and not by_example and "flash" not in implementation
        return PackedCall(self.config, positions, segments_of(positions, real), whole)

    def _is_packed(self, positions: torch.Tensor, real: torch.Tensor | None, inputs: Batch) -> bool:
        use_cache = inputs.get("use_cache")
        if use_cache is None:
            use_cache = self.behaviour.causal and getattr(self.config, "use_cache", False)
        if real is None and not use_cache:
            return True  # even with one example in each row, so that all ranks make the same calls
        restarts = torch.diff(positions) <= 0
        return bool((restarts if real is None else restarts & real[:, 1:] & real[:, :-1]).any())

    def _for_the_layers(self, inputs: Batch, call: PackedCall) -> Batch:
        if inputs.get(c.POSITION_IDS) is None:  # the model's head did not pass them on
            inputs[c.POSITION_IDS] = call.positions
        if self.has_mixers:
            return {**_without(inputs, *FLASH_ARGUMENTS, "seq_idx"), LAYOUT: call.layout}
        return inputs

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _run_on_rows(self, backbone: PreTrainedModel, forward: Forward, inputs: Batch, layout: Layout) -> Any:
        groups = PaddedGroups(layout, groups_for(backbone, layout, self._method()))
        as_tuple = inputs.get("return_dict") is False
        inputs = _without(inputs, c.POSITION_IDS, c.ATTENTION_MASK, *FLASH_ARGUMENTS, "seq_idx", "return_dict")
        with_mask = self._method() == Method.PADDED and not self.behaviour.causal
        outputs = call_in_groups(forward, inputs, groups, with_mask)
        return outputs.to_tuple() if as_tuple else outputs


_MASK_BUILDERS = AttentionMaskInterface()


def groups_for(model: PreTrainedModel, layout: Layout, method: Method) -> list[Ints]:
    """The examples of each call of a whole backbone."""
    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    has_peers = distributed and torch.distributed.get_world_size() > 1
    if method == Method.UNPADDED:
        if has_peers and torch.is_grad_enabled():
            raise IsolationError(
                f"padding changes the outputs of this {model.config.model_type} model, so it runs once for each length "
                "of example, and ranks would fall out of step. Use dataset.bucket(...) with PaddingCollator instead"
            )
        return like_lengths(layout.lengths)
    # DDP allows one reentrant backward pass through each layer.
    return layout.groups(1 if has_peers and checkpoints_reentrantly(model) else CALLS)


def _without(inputs: Batch, *names: str) -> Batch:
    return {name: value for name, value in inputs.items() if name not in names}


def _check_flash_boundaries(module: PreTrainedModel, inputs: Batch, tokens: torch.Tensor) -> None:
    edges = inputs.get(FLASH_ARGUMENTS[0])
    if edges is None or torch.compiler.is_compiling():
        return
    if is_replica(module) or not len(edges) or int(edges[0]) != 0 or int(edges[-1]) != tokens.shape[:2].numel():
        raise IsolationError(
            "cu_seq_lens_q no longer fits the batch. DataParallel, context parallelism and accelerate's dispatcher "
            "cut it up, so with FlashAttention use DDP or FSDP, and dispatch_batches=False"
        )
