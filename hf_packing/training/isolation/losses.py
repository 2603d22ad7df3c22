"""The loss of a prepared model: a weight for each token, and an output layer that runs only where it is trained."""

import threading
from typing import Any

import torch
from transformers import PreTrainedModel

from hf_packing.compat.transformers import has_own_loss_function
from hf_packing.core import columns as c
from hf_packing.core.errors import SetupError
from hf_packing.training.collators.rows import Batch
from hf_packing.training.isolation.behaviour import Options
from hf_packing.training.isolation.calls import ITEMS
from hf_packing.training.isolation.forwards import Forward
from hf_packing.training.isolation.tensors import NoLabels, plain

#: An argument of a prepared model: the caller needs the loss, and no logits.
LOSS_ONLY = "loss_only"
#: In a batch in which every example weighs the same: its trained tokens for each example, repeated for each row.
TOKENS_PER_EXAMPLE = "tokens_per_example"
#: TRL's head, which gives a few numbers for each trained token in place of logits.
_FUSED = "fused_lm_head"
_ALIGNED_WITH_LABELS = ("shift_labels", "support_ids", "score_ids", "logits_to_keep")
_PAST_THE_WEIGHTS = (
    "this trainer computes a loss of its own, and would lose the batch's loss_weights. They work with Trainer, and "
    'with SFTTrainer and loss_type="nll" after hp.prepare(trainer)'
)


class _Wanted(threading.local):
    #: The positions, in the flattened batch, whose hidden states the head is to be given.
    places: torch.Tensor | None = None


_wanted = _Wanted()


class HeadLoss:
    """In front of a model's head."""

    def __init__(self, shifts_labels: bool, skips_untrained: bool, options: Options) -> None:
        self.options = options
        self.shifts_labels = shifts_labels
        self.skips_untrained = skips_untrained

    def wants(self, inputs: Batch) -> bool:
        return any(name in inputs for name in (c.LOSS_WEIGHTS, LOSS_ONLY, _FUSED))

    def __call__(self, module: PreTrainedModel, forward: Forward, inputs: Batch) -> Any:
        weights, scale = inputs.pop(c.LOSS_WEIGHTS, None), inputs.pop(TOKENS_PER_EXAMPLE, None)
        if weights is not None and inputs.get(c.POSITION_IDS) is None and inputs.get(c.INPUT_IDS) is not None:
            inputs[c.INPUT_IDS] = plain(inputs[c.INPUT_IDS])  # a padded batch, marked only for its weights
        is_loss_only, labels = inputs.pop(LOSS_ONLY, False), inputs.get(c.LABELS)
        if labels is None:
            if weights is not None and module.training and torch.is_grad_enabled():
                raise SetupError(
                    "this batch has loss_weights but no labels, so the weights would be lost. Label smoothing and "
                    "compute_loss_func cannot use them; for a loss of your own, take them out of the batch"
                )
            return forward(**inputs)
        if weights is not None and scale is not None and inputs.get(ITEMS) is not None:
            weights = weights / scale[:, None]  # the items are examples
        is_fused = bool(inputs.get(_FUSED))
        if is_fused and weights is not None and not self.options.sums_log_probs:
            raise SetupError(_PAST_THE_WEIGHTS)
        has_own_loss = has_own_loss_function(module) and not is_fused
        if has_own_loss and weights is not None:
            raise SetupError("loss_weights scale the cross-entropy, and would bypass this model's own loss_function")
        places = self._trained_places(inputs) if (is_loss_only or is_fused) and not has_own_loss else None
        if places is None:
            return self._weighted(forward, inputs, weights)

        def at_places(values: torch.Tensor, first: int) -> torch.Tensor:
            return torch.nn.functional.pad(values.flatten()[places + 1], (1, 0), value=first)[None]

        # A head predicts each label from the position before it, so one spare position ends the row.
        _wanted.places = torch.cat([places, places[-1:]])
        try:
            few = {**inputs, c.LABELS: at_places(labels, c.IGNORE)}
            outputs = self._weighted(forward, few, None if weights is None else at_places(weights, 0))
        finally:
            _wanted.places = None
        if is_fused:
            return _in_the_batch(outputs, places, labels.shape)
        return type(outputs)(**{name: value for name, value in outputs.items() if name != "logits"})

    def _trained_places(self, inputs: Batch) -> torch.Tensor | None:
        """Those from which a label is predicted. None if the head is to run everywhere."""
        has_aligned_inputs = any(inputs.get(name) is not None for name in _ALIGNED_WITH_LABELS)
        wants_a_tuple = inputs.get("return_dict") is False
        if not self.skips_untrained or has_aligned_inputs or wants_a_tuple or torch.compiler.is_compiling():
            return None
        is_trained = torch.nn.functional.pad(inputs[c.LABELS][:, 1:] != c.IGNORE, (0, 1))
        places = plain(is_trained).flatten().nonzero()[:, 0]
        return places if len(places) else None

    def _weighted(self, forward: Forward, inputs: Batch, weights: torch.Tensor | None) -> Any:
        if weights is None:
            return forward(**inputs)
        labels, is_fused = plain(inputs[c.LABELS]), inputs.get(_FUSED)
        as_tuple = inputs.pop("return_dict", None) is False
        # With no labels to train, the head's own loss is only what it adds to theirs, such as a router's.
        untrained = torch.full_like(labels, c.IGNORE).as_subclass(NoLabels)
        outputs = forward(**inputs if is_fused else {**inputs, c.LABELS: untrained})
        if self.shifts_labels:
            labels, weights = labels[:, 1:], weights[:, 1:]
        rows, columns = (labels != c.IGNORE).nonzero(as_tuple=True)
        count = torch.as_tensor(len(rows) if inputs.get(ITEMS) is None else inputs[ITEMS]).clamp(min=1)
        if is_fused:
            unweighted = outputs["log_probs"]
            outputs["log_probs"] = unweighted * weights.to(unweighted.device)
            added = (unweighted - outputs["log_probs"]).sum()
        else:
            losses = _token_losses(outputs, rows, columns, labels[rows, columns])
            added = (losses * weights[rows, columns].to(losses)).sum()
        outputs["loss"] = outputs["loss"] + added / plain(count).to(added.device)
        return outputs.to_tuple() if as_tuple else outputs


class TrainedStates:
    """In front of the backbone: hands the head only the hidden states that it has asked for."""

    def wants(self, inputs: Batch) -> bool:
        return _wanted.places is not None or c.LOSS_WEIGHTS in inputs

    def __call__(self, module: PreTrainedModel, forward: Forward, inputs: Batch) -> Any:
        if c.LOSS_WEIGHTS in inputs:
            raise SetupError(_PAST_THE_WEIGHTS)
        places, _wanted.places = _wanted.places, None
        outputs = forward(**inputs)
        states = outputs.last_hidden_state.flatten(0, 1)
        outputs["last_hidden_state"] = states.index_select(0, torch.as_tensor(places, device=states.device))[None]
        return outputs


def _token_losses(outputs: Any, rows: torch.Tensor, columns: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    if outputs.get("logits") is None:
        raise SetupError("loss_weights need the model's logits, which a fused loss such as Liger's does not give")
    logits = outputs["logits"]
    chosen = logits[rows.to(logits.device), columns.to(logits.device)].float()
    return torch.nn.functional.cross_entropy(chosen, labels.to(logits.device), reduction="none")


def _in_the_batch(outputs: Any, places: torch.Tensor, shape: torch.Size) -> Any:
    """TRL's numbers for each token, put back at their places. It has zeros at the others."""
    for name, value in list(outputs.items()):
        if torch.is_tensor(value) and value.shape[:2] == (1, len(places)):
            spread = value.new_zeros(shape.numel(), *value.shape[2:]).index_copy(0, places.to(value.device), value[0])
            outputs[name] = spread.unflatten(0, shape)[:, :-1]
    return outputs
