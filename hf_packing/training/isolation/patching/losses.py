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
from hf_packing.training.isolation.attention.dispatch import Call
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
            items = torch.as_tensor(inputs[STEP_ITEMS], device=labels.device)
            inputs[STEP_ITEMS] = items = torch.where(items > 0, items, 1)
            if weights is not None and examples is not None:  # the step's items are examples
                weights = weights * examples.sum() / (labels != c.IGNORE).sum().clamp(min=1)
            if weights is None and not self.shifts_labels:  # few of these heads read the step's items
                return _scaled(forward, without(inputs, STEP_ITEMS), (labels != c.IGNORE).sum() / items)
        skips = self.options.skips_unused if is_fused else is_loss_only and not has_own_loss_function(module)
        places = self._trained_places(inputs) if skips and not self.options.is_bypassed else None
        if places is None:
            return forward(**inputs) if weights is None else self._weighted(module, forward, inputs, weights)

        def at_places(values: torch.Tensor, first: int) -> torch.Tensor:
            return torch.nn.functional.pad(values.flatten()[places + 1], (1, 0), value=first)[None]

        # A head predicts each label from the position before it, so one spare position ends the row.
        call.head_places, few = torch.cat([places, places[-1:]]), {**inputs, c.LABELS: at_places(labels, c.IGNORE)}
        outputs = forward(**few) if weights is None else self._weighted(module, forward, few, at_places(weights, 0))
        return _in_the_batch(outputs, places, labels.shape) if is_fused else type(outputs)(**without(outputs, "logits"))

    def _trained_places(self, inputs: Batch) -> torch.Tensor | None:
        """Those from which a label is predicted. None if the head is to run everywhere."""
        has_aligned_inputs = any(inputs.get(name) is not None for name in _ALIGNED_WITH_LABELS)
        wants_a_tuple = inputs.get("return_dict") is False
        if not self.skips_untrained or has_aligned_inputs or wants_a_tuple or torch.compiler.is_compiling():
            return None
        places = torch.nn.functional.pad(inputs[c.LABELS][:, 1:] != c.IGNORE, (0, 1)).flatten().nonzero()[:, 0]
        return places if len(places) else None

    def _weighted(self, module: PreTrainedModel, forward: Forward, inputs: Batch, weights: torch.Tensor) -> Any:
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
            outputs["loss"] = _weighted_loss(module, outputs, labels, weights, count)
        return outputs.to_tuple() if inputs.get("return_dict") is False else outputs


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _weighted_loss(
    module: PreTrainedModel, outputs: Any, labels: torch.Tensor, weights: torch.Tensor, count: torch.Tensor | int
) -> torch.Tensor:
    """Raises ``SetupError`` unless the head's own loss is the cross-entropy that is weighted here."""
    logits, is_trained = outputs.get("logits"), labels != c.IGNORE
    if logits is None:
        raise SetupError("loss_weights need the model's logits, which a fused loss such as Liger's does not give")
    chosen = logits[:, : labels.shape[1]][is_trained.to(logits.device)].float()
    losses = torch.nn.functional.cross_entropy(chosen, labels[is_trained].to(logits.device), reduction="none")
    router_loss = outputs.get("aux_loss")
    coefficient = getattr(module.config.get_text_config(), "router_aux_loss_coef", 0)
    added = 0 if router_loss is None else getattr(module, "router_aux_loss_coef", coefficient) * router_loss
    tolerance = 1e-4 if logits.dtype == torch.float32 else 2e-2
    if (outputs["loss"] - added - losses.mean()).abs() > tolerance * losses.mean().clamp(min=0.1):
        raise SetupError(
            "loss_weights scale the cross-entropy, and would bypass this model's own loss_function or head: take "
            "the weights out of the batch, and apply them in that loss"
        )
    return (losses * weights[is_trained].to(losses)).sum() / torch.as_tensor(count).to(losses.device) + added


def _scaled(forward: Forward, inputs: Batch, factor: torch.Tensor | int) -> Any:
    outputs = forward(**without(inputs, "return_dict"))
    outputs["loss"] = outputs["loss"] * torch.as_tensor(factor).to(outputs["loss"].device)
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
