"""What a prepared decoder or encoder does with a call: keep its examples apart, or run its tree of prefixes."""

from typing import Any

import torch
from transformers import PreTrainedModel

from hf_packing.compat.transformers import checkpoints_reentrantly
from hf_packing.core import columns as c
from hf_packing.core.errors import IsolationError
from hf_packing.core.ragged import Ints
from hf_packing.planning.like_lengths import like_lengths
from hf_packing.training.collators.rows import Batch
from hf_packing.training.isolation.attention import PackedCall, declined, running, running_call
from hf_packing.training.isolation.behaviour import Method
from hf_packing.training.isolation.forwards import Forward
from hf_packing.training.isolation.kernels import FLASH_ARGUMENTS
from hf_packing.training.isolation.layout import CALLS, Layout, PaddedGroups
from hf_packing.training.isolation.mixers import CALL
from hf_packing.training.isolation.repad import call_in_groups, join_outputs
from hf_packing.training.isolation.tensors import PackedIds, plain
from hf_packing.training.isolation.tree import PrefixTree
from hf_packing.training.isolation.triage import Triage

_TOKENS = (c.INPUT_IDS, "inputs_embeds")
ITEMS = "num_items_in_batch"


class PackedCalls:
    """In front of the model, its backbone, and any model between them. Trainers call each of these directly."""

    def __init__(self, triage: Triage, module: PreTrainedModel, is_outermost: bool) -> None:
        self.triage = triage
        self.is_backbone = module is triage.backbone
        has_head = module.get_output_embeddings() is not None or (is_outermost and module.base_model is not module)
        self.is_head = has_head and not self.is_backbone

    def wants(self, inputs: Batch) -> bool:
        return running_call() is not None or self.triage.is_worth_a_look(inputs)

    def __call__(self, module: PreTrainedModel, forward: Forward, inputs: Batch) -> Any:
        call = self._outer_call() or self.triage.call_for(module, inputs)
        if call is None:
            with declined():
                return forward(**inputs)
        if isinstance(inputs.get(c.INPUT_IDS), PackedIds):
            inputs[c.INPUT_IDS] = plain(inputs[c.INPUT_IDS])
        if torch.is_tensor(inputs.get(ITEMS)):  # a step with no trained token would divide zero by zero
            inputs[ITEMS] = plain(torch.where(inputs[ITEMS] > 0, inputs[ITEMS], 1))
        if self.triage.behaviour.causal:
            inputs["use_cache"] = False
        if call.tree is not None and not call.is_compressed and not self.is_head:
            return self._run_on_tree(forward, inputs, call, call.tree)
        # A head keeps its mask, by which a router's loss leaves the padding out.
        if call.tree is None and not self.is_head and getattr(inputs.get(c.ATTENTION_MASK), "ndim", None) == 2:
            inputs[c.ATTENTION_MASK] = None
        # Without a mask, transformers moves the model's rule to each example's start, but not an image's block in it.
        if call.has_images and not self.is_head and inputs.get(c.ATTENTION_MASK) is None:
            inputs[c.ATTENTION_MASK] = torch.ones_like(call.positions)
        if self.is_backbone and self.triage.method() != Method.LAYERS:
            with running(None):
                return self._run_on_rows(module, forward, inputs, call.layout)
        return self._run(forward, inputs, call)

    def _run(self, forward: Forward, inputs: Batch, call: PackedCall) -> Any:
        if self.is_backbone and inputs.get(c.POSITION_IDS) is None:  # the model's head did not pass them on
            inputs[c.POSITION_IDS] = call.positions
        if self.is_backbone and self.triage.has_mixers:
            inputs = {**_without(inputs, *FLASH_ARGUMENTS, "seq_idx"), CALL: call}
        with running(call):
            return forward(**inputs)

    def _run_on_tree(self, forward: Forward, inputs: Batch, call: PackedCall, tree: PrefixTree) -> Any:
        as_tuple = inputs.get("return_dict") is False
        nodes = {name: tree.compress(inputs[name]) for name in _TOKENS if inputs.get(name) is not None}
        nodes[c.POSITION_IDS] = tree.compress(call.positions)
        # Given a mask, transformers does not take the jumps in these positions for the starts of examples.
        nodes[c.ATTENTION_MASK] = torch.ones_like(nodes[c.POSITION_IDS])
        call.is_compressed = True
        try:
            outputs = self._run(forward, _without(inputs, *FLASH_ARGUMENTS, "return_dict") | nodes, call)
        finally:
            call.is_compressed = False
        outputs = join_outputs([outputs], tree)
        return outputs.to_tuple() if as_tuple else outputs

    def _outer_call(self) -> PackedCall | None:
        call = running_call()
        return call if call is not None and call.config is self.triage.config else None

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _run_on_rows(self, backbone: PreTrainedModel, forward: Forward, inputs: Batch, layout: Layout) -> Any:
        groups = PaddedGroups(layout, groups_for(backbone, layout, self.triage.method()))
        as_tuple = inputs.get("return_dict") is False
        inputs = _without(inputs, c.POSITION_IDS, c.ATTENTION_MASK, *FLASH_ARGUMENTS, "seq_idx", "return_dict")
        with_mask = self.triage.method() == Method.PADDED and not self.triage.behaviour.causal
        outputs = call_in_groups(forward, inputs, groups, with_mask)
        return outputs.to_tuple() if as_tuple else outputs


class PlainIds:
    """In front of the token embeddings."""

    def wants(self, inputs: Batch) -> bool:
        return any(isinstance(value, PackedIds) for value in inputs.values())

    def __call__(self, module: torch.nn.Module, forward: Forward, inputs: Batch) -> Any:
        return forward(**{name: plain(ids) if isinstance(ids, PackedIds) else ids for name, ids in inputs.items()})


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
