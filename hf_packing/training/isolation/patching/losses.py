"""The loss of a prepared model: a weight for each token, and an output layer that runs only where it is trained."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedModel

from hf_packing.compat.transformers import has_own_loss_function
from hf_packing.core import columns as c
from hf_packing.core.errors import SetupError
from hf_packing.training.batches.layout import SEGMENT_IDS, TARGET_SEGMENT_IDS, Batch
from hf_packing.training.batches.loss import LOSS_ITEMS, STEP_ITEMS, WEIGHT_BITS, exact_weights
from hf_packing.training.batches.marks import NoLabels
from hf_packing.training.batches.transfers import upload
from hf_packing.training.isolation.attention.call import Call
from hf_packing.training.isolation.behaviour import Options
from hf_packing.training.isolation.patching.forwards import Forward, without

#: An argument of a prepared model: the caller needs the loss, and no logits.
LOSS_ONLY = "loss_only"
#: TRL's head, which gives a few numbers for each trained token in place of logits.
_FUSED = "fused_lm_head"
_ALIGNED_WITH_LABELS = ("shift_labels", "support_ids", "score_ids", "logits_to_keep")


@dataclass
class HeadLoss:
    """Around a model's head."""

    options: Options
    shifts_labels: bool = False
    skips_untrained: bool = False

    def __call__(self, module: PreTrainedModel, forward: Forward, inputs: Batch, call: Call) -> Any:
        weights = None if inputs.get(c.LOSS_WEIGHTS) is None else exact_weights(inputs)
        examples, is_loss_only, labels = inputs.get(LOSS_ITEMS), inputs.get(LOSS_ONLY), inputs.get(c.LABELS)
        has_packs = call.has_packs or inputs.get(SEGMENT_IDS) is not None  # also while the model is bypassed
        inputs = without(inputs, SEGMENT_IDS, TARGET_SEGMENT_IDS, c.LOSS_WEIGHTS, WEIGHT_BITS, LOSS_ITEMS, LOSS_ONLY)
        if labels is None:
            if weights is not None and module.training and torch.is_grad_enabled():
                raise SetupError(
                    "this batch has loss_weights but no labels, so the weights would be lost. Label smoothing and "
                    "compute_loss_func cannot use them; for a loss of your own, take them out of the batch"
                )
            return forward(**inputs)
        is_fused = bool(inputs.get(_FUSED))
        if isinstance(labels, NoLabels):  # a compiled graph cannot take these
            inputs[c.LABELS] = labels = torch.full(labels.shape, c.IGNORE, device=labels.device)
            if not is_fused:
                return _without_loss(forward, inputs)
        if has_packs and inputs.get(STEP_ITEMS) is not None:  # a step with no trained token would divide by zero
            items = upload(torch.as_tensor(inputs[STEP_ITEMS]), labels.device)
            inputs[STEP_ITEMS] = items = torch.where(items > 0, items, 1)
            if weights is not None and examples is not None:  # the step's items are examples
                weights = weights * examples.sum() / (labels != c.IGNORE).sum().clamp(min=1)
            if weights is None and not self.shifts_labels:  # few of these heads read the step's items
                return _scaled(forward, without(inputs, STEP_ITEMS), (labels != c.IGNORE).sum() / items)
        skips = self.options.skips_unused if is_fused else is_loss_only and not has_own_loss_function(module)
        if not skips or not self._may_skip(inputs) or (chosen := _choose_trained(call, labels)) is None:
            return forward(**inputs) if weights is None else self._weighted(module, forward, inputs, weights, call)
        call.head_places, inputs[c.LABELS] = chosen
        places = call.head_places[:-1]
        if weights is not None:
            weights = torch.nn.functional.pad(weights.flatten()[places + 1], (1, 0))[None]
        outputs = forward(**inputs) if weights is None else self._weighted(module, forward, inputs, weights, call)
        return _in_the_batch(outputs, places, labels.shape) if is_fused else type(outputs)(**without(outputs, "logits"))

    def _may_skip(self, inputs: Batch) -> bool:
        has_aligned_inputs = any(inputs.get(name) is not None for name in _ALIGNED_WITH_LABELS)
        is_ruled_out = has_aligned_inputs or inputs.get("return_dict") is False or torch.compiler.is_compiling()
        return self.skips_untrained and not self.options.is_bypassed and not is_ruled_out

    def _weighted(
        self, module: PreTrainedModel, forward: Forward, inputs: Batch, weights: torch.Tensor, call: Call
    ) -> Any:
        is_fused, labels = inputs.get(_FUSED), inputs[c.LABELS]
        outputs = forward(**without(inputs, "return_dict", *() if is_fused else (STEP_ITEMS,)))
        if self.shifts_labels:
            labels, weights = labels[:, 1:], weights[:, 1:]
        count = (labels != c.IGNORE).sum().clamp(min=1) if inputs.get(STEP_ITEMS) is None else inputs[STEP_ITEMS]
        if is_fused:
            unweighted = outputs["log_probs"]
            outputs["log_probs"] = unweighted * weights.to(unweighted.device)
            outputs["loss"] = outputs["loss"] + (unweighted - outputs["log_probs"]).sum() / count
        else:
            trained = _trained_places(call, inputs[c.LABELS], self.shifts_labels)
            outputs["loss"] = _weighted_loss(module, outputs, trained, labels, weights, count)
        return outputs.to_tuple() if inputs.get("return_dict") is False else outputs


def _choose_trained(call: Call, labels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor] | None:
    """The places from which a label is predicted, and the labels of a row of only those. None if there are none."""
    targets = torch.nn.functional.pad(call.on_host(labels)[:, 1:], (0, 1), value=c.IGNORE).flatten()
    places = (targets != c.IGNORE).nonzero()[:, 0]
    if not len(places):
        return None
    # A head predicts each label from the position before it, so one spare position ends the row.
    few = torch.nn.functional.pad(targets[places], (1, 0), value=c.IGNORE)[None]
    return upload(torch.cat([places, places[-1:]]), labels.device), call.on_host.upload(few, labels.device)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _trained_places(call: Call, labels: torch.Tensor, shifts: bool) -> torch.Tensor:
    """Their rows and their columns."""
    return upload((call.on_host(labels)[:, int(shifts) :] != c.IGNORE).nonzero(), labels.device).T


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _weighted_loss(
    module: PreTrainedModel,
    outputs: Any,
    trained: torch.Tensor,
    labels: torch.Tensor,
    weights: torch.Tensor,
    count: Any,
) -> torch.Tensor:
    """Raises ``SetupError`` unless the head's own loss is the cross-entropy that is weighted here."""
    logits, (rows, columns) = outputs.get("logits"), trained
    if logits is None:
        raise SetupError("loss_weights need the model's logits, which a fused loss such as Liger's does not give")
    chosen = logits.flatten(0, 1).index_select(0, (rows * logits.shape[1] + columns).to(logits.device)).float()
    losses = torch.nn.functional.cross_entropy(chosen, labels[rows, columns].to(logits.device), reduction="none")
    router_loss = outputs.get("aux_loss")
    coefficient = getattr(module.config.get_text_config(), "router_aux_loss_coef", 0)
    added = 0 if router_loss is None else getattr(module, "router_aux_loss_coef", coefficient) * router_loss
    tolerance = 1e-4 if logits.dtype == torch.float32 else 2e-2
    if (outputs["loss"] - added - losses.mean()).abs() > tolerance * losses.mean().clamp(min=0.1):
        raise SetupError(
            "loss_weights scale the cross-entropy, and would bypass this model's own loss_function or head: take "
            "the weights out of the batch, and apply them in that loss"
        )
    return (losses * weights[rows, columns].to(losses)).sum() / upload(torch.as_tensor(count), losses.device) + added


def _scaled(forward: Forward, inputs: Batch, factor: torch.Tensor | int) -> Any:
    outputs = forward(**without(inputs, "return_dict"))
    outputs["loss"] = outputs["loss"] * upload(torch.as_tensor(factor), outputs["loss"].device)
    return outputs.to_tuple() if inputs.get("return_dict") is False else outputs


def _without_loss(forward: Forward, inputs: Batch) -> Any:
    """One label keeps any head's mean finite."""
    inputs[c.LABELS][0, -1] = 0
    return _scaled(forward, without(inputs, STEP_ITEMS), 0)


def _in_the_batch(outputs: Any, places: torch.Tensor, shape: torch.Size) -> Any:
    """TRL's numbers for each token, put back at their places. It has zeros at the others."""
    for name, value in list(outputs.items()):
        if torch.is_tensor(value) and value.shape[:2] == (1, len(places)):
            spread = value.new_zeros(shape.numel(), *value.shape[2:]).index_copy(0, places.to(value.device), value[0])
            outputs[name] = spread.unflatten(0, shape)[:, :-1]
    return outputs
