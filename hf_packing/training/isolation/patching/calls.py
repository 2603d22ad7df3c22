"""What a prepared decoder or encoder does with a call: keep its examples apart, or run its tree of prefixes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedModel

from hf_packing.core import columns as c
from hf_packing.core.errors import IsolationError, SetupError
from hf_packing.training.batches.layout import FLASH_ARGUMENTS, SEGMENT_IDS, SEQ_IDX, Batch, padding_mask
from hf_packing.training.batches.transfers import upload
from hf_packing.training.isolation.attention.call import Call, current_call, running
from hf_packing.training.isolation.behaviour import Method, Options
from hf_packing.training.isolation.groups import PaddedGroups, call_in_groups, groups_for, join_outputs
from hf_packing.training.isolation.patching.arguments import has_own_mask
from hf_packing.training.isolation.patching.forwards import Forward, without
from hf_packing.training.isolation.patching.layers import ROW_LENGTHS, has_neftune, rotary_layers_in, with_noise
from hf_packing.training.isolation.patching.losses import HeadLoss
from hf_packing.training.isolation.patching.mixers import PLAN, Plan
from hf_packing.training.isolation.patching.triage import Triage

_BOUNDARIES = (*FLASH_ARGUMENTS, SEQ_IDX)


class Calls:
    """In front of the model, its backbone, and any model between them. Trainers call each of these directly."""

    def __init__(self, triage: Triage, loss: HeadLoss) -> None:
        self.triage = triage
        self.loss = loss
        #: For a trainer's check: it is given each call's hidden states and mask, and returns those that the head gets.
        self.observer: Callable[[torch.Tensor, torch.Tensor | None, Call], torch.Tensor] | None = None

    def run_head(self, module: PreTrainedModel, forward: Forward, inputs: Batch) -> Any:
        call = self._outer_call() or self.triage.call_for(module, inputs)
        if call.has_packs and not call.is_past_head:
            # Only a router's loss reads the head's mask, to leave the padding out.
            inputs[c.ATTENTION_MASK] = (call.segments > 0).long()
            inputs.setdefault(c.POSITION_IDS, call.positions)
        if (call.segments is not None or call.has_fillers) and self.triage.behaviour.causal:
            inputs["use_cache"] = False
        with running(call):
            return self.loss(module, forward, inputs, call)

    def run_body(self, is_backbone: bool, module: PreTrainedModel, forward: Forward, inputs: Batch) -> Any:
        if inputs.get(c.LOSS_WEIGHTS) is not None:
            raise SetupError("this call goes past the model's head, so its loss_weights would be lost: call the model")
        call = self._outer_call() or self.triage.call_for(module, inputs)
        inputs.pop(SEGMENT_IDS, None)
        was_past_head, call.is_past_head = call.is_past_head, True
        try:
            with running(call):
                if was_past_head:
                    return self._run(is_backbone, module, forward, inputs, call)
                return self._run_for_head(is_backbone, module, forward, inputs, call)
        finally:
            call.is_past_head = was_past_head

    def _outer_call(self) -> Call | None:
        call = current_call()
        return call if call is not None and call.config is self.triage.config else None

    def _run_for_head(self, is_backbone: bool, module: Any, forward: Forward, inputs: Batch, call: Call) -> Any:
        """The first module beneath the head takes and gives the batch's own shape, whatever runs inside."""
        real = None if self.observer is None else padding_mask(inputs)
        if call.segments is not None and inputs.get(c.INPUT_IDS) is not None and has_neftune(module):
            inputs[ROW_LENGTHS] = _row_lengths(call)
            forward = partial(with_noise, module, forward)
        if not torch.compiler.is_compiling() and call.method == Method.LAYERS and inputs.get(c.INPUT_IDS) is not None:
            self.triage.count(call, inputs[c.INPUT_IDS].numel())
        run = partial(self._run, is_backbone, module, forward, call=call)
        outputs = run(inputs) if call.tree is None else _run_on_tree(run, inputs, call, self.triage.options)
        if self.observer is not None and getattr(outputs, "last_hidden_state", None) is not None:
            outputs["last_hidden_state"] = self.observer(outputs.last_hidden_state, real, call)
        if call.head_places is not None:
            states = outputs.last_hidden_state.flatten(0, 1)
            outputs["last_hidden_state"] = states.index_select(0, call.head_places.to(states.device))[None]
        return outputs

    def _run(self, is_backbone: bool, module: Any, forward: Forward, inputs: Batch, call: Call) -> Any:
        if call.segments is None and not call.has_fillers:
            return forward(**inputs)
        if self.triage.behaviour.causal:
            inputs["use_cache"] = False
        if call.has_fillers:
            return self._run_with_fillers(module, forward, inputs, call) if is_backbone else forward(**inputs)
        if call.tree is None and not has_own_mask(inputs):
            # Without a mask, transformers moves the model's rule to each example's start, but not an image's block.
            inputs[c.ATTENTION_MASK] = torch.ones_like(call.positions) if call.has_images else None
        if not is_backbone:
            return forward(**inputs)
        limit, is_by_layer = self.triage.rope_limit, call.method == Method.LAYERS
        is_mixed = limit is not None and call.has_packs and not (is_by_layer and rotary_layers_in(module))
        if is_mixed and call.layout.lengths.max() > limit:
            raise IsolationError(
                f"an example of over {limit} tokens changes this model's rotary frequencies for the others in its "
                f"pack: give the template max_length={limit}"
            )
        if not is_by_layer:
            return self._run_on_rows(module, forward, inputs, call)
        if inputs.get(c.POSITION_IDS) is None:  # the model's head did not pass them on
            inputs[c.POSITION_IDS] = call.positions
        return forward(**{**without(inputs, *_BOUNDARIES), PLAN: Plan(call)} if self.triage.has_mixers else inputs)

    def _run_with_fillers(self, backbone: PreTrainedModel, forward: Forward, inputs: Batch, call: Call) -> Any:
        if call.method == Method.LAYERS:
            return forward(**inputs, **{PLAN: Plan(call)})
        if inputs.get(c.POSITION_IDS) is not None:
            inputs[c.POSITION_IDS] = inputs[c.POSITION_IDS].expand(call.layout.shape)
        return self._run_on_rows(backbone, forward, inputs, call)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _run_on_rows(self, backbone: PreTrainedModel, forward: Forward, inputs: Batch, call: Call) -> Any:
        groups = PaddedGroups(call.layout, groups_for(backbone, call.layout, call.method, call.most_groups))
        self.triage.count(call, call.layout.size, sum(real.size for real in groups.real))
        rows, with_mask = without(inputs, "return_dict"), False
        if not call.has_fillers:
            rows = without(rows, c.POSITION_IDS, c.ATTENTION_MASK, *_BOUNDARIES)
            with_mask = call.method == Method.PADDED and not self.triage.behaviour.causal
        with running(Call(call.config)):
            outputs = call_in_groups(forward, rows, groups, with_mask)
        return outputs.to_tuple() if inputs.get("return_dict") is False else outputs


def _row_lengths(call: Call) -> torch.Tensor:
    if call.has_packs:
        return upload(call.layout.example_lengths(), call.segments.device)
    return torch.full_like(call.segments, call.segments.shape[1])


def _run_on_tree(run: Forward, inputs: Batch, call: Call, options: Options) -> Any:
    tree: Any = call.tree
    per_token = (c.INPUT_IDS, "inputs_embeds", ROW_LENGTHS)
    nodes = {name: tree.compress(inputs[name]) for name in per_token if inputs.get(name) is not None}
    nodes[c.POSITION_IDS] = tree.compress(call.positions)
    # Given a mask, transformers does not take the jumps in these positions for the starts of examples.
    nodes[c.ATTENTION_MASK] = torch.ones_like(nodes[c.POSITION_IDS])

    def join(parts: list[torch.Tensor]) -> torch.Tensor:
        joined: torch.Tensor = tree.expand(parts[0])
        if options.guards_padding and joined.requires_grad and not call.has_packs:
            joined.register_hook(partial(_refuse_gradient, call.segments == 0))
        return joined

    outputs = join_outputs([run(without(inputs, *FLASH_ARGUMENTS, "return_dict") | nodes)], [(1, len(tree))], join)
    return outputs.to_tuple() if inputs.get("return_dict") is False else outputs


def _has_values(gradient: torch.Tensor) -> torch.Tensor:
    """For each token. An overflow in half precision spreads NaN to the padding too, so that does not count."""
    return gradient.nan_to_num(0, 0, 0).reshape(*gradient.shape[:2], -1).any(dim=2)


def _refuse_gradient(is_padding: torch.Tensor, gradient: torch.Tensor | None) -> None:
    if gradient is not None and (_has_values(gradient) & is_padding.to(gradient.device)).any():
        raise IsolationError(
            "this trainer's loss has begun to read the outputs at the padding, which a prepared model leaves out: "
            "multiply it by attention_mask, or train without hp.prepare"
        )
