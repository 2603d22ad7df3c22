"""How ``model(**batch).loss`` becomes a pass's part of its step's mean, in any model, prepared or not.

Many heads ignore ``num_items_in_batch``. So a batch says what its mean is to be multiplied by, and a patch of the
model's ``__call__`` takes that out of the arguments and applies it.
"""

import warnings
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch

from hf_packing.core import columns as c
from hf_packing.core.attributes import setting_all
from hf_packing.core.errors import SetupError
from hf_packing.training.batches.layout import SEGMENT_IDS, Batch, has_token_labels, padding_mask
from hf_packing.training.batches.loss import LOSS_ITEMS, count_trained
from hf_packing.training.feeds.collate import IdleBatch
from hf_packing.training.feeds.ranks import Ranks
from hf_packing.training.isolation.behaviour import Sharing
from hf_packing.training.isolation.patching.install import installation_of

#: A Python float, since FSDP and DeepSpeed round the tensors of a batch.
LOSS_SCALE = "loss_scale"
#: In a batch that is within its budget only if its prefixes are shared. A model would not share them to save less than
#: 5%, nor when it is compiled.
MUST_SHARE = "must_share_prefixes"


#: What became of a pass's scale: it was read or applied, or else an unscaled ``loss`` or the ``logits`` were trained.
_SCALED = "scaled"
#: Those of the pass that a loop has in hand.
_fates: list[set[str]] = []


class Pass(dict[str, Any]):
    """The arguments of one call of a model."""

    def __init__(self, arguments: Batch, example_scale: float = 1.0, fate: set[str] | None = None) -> None:
        super().__init__(arguments)
        self._example_scale, self.fate = example_scale, set[str]() if fate is None else fate

    @property
    def example_scale(self) -> float:
        """What a loss of your own is to be multiplied by, if it is a mean over the examples or over the pairs."""
        self.fate.add(_SCALED)
        return self._example_scale

    def __getitem__(self, name: str) -> Any:
        self.fate.update([_SCALED] if name == LOSS_SCALE else [])
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def items(self) -> Any:
        self.fate.add(_SCALED)  # what becomes of a copy cannot be seen
        return super().items()

    def to(self, device: "torch.device | str | int | None", non_blocking: bool = False) -> "Pass":
        tensors = [(name, value) for name, value in super().items() if torch.is_tensor(value)]
        moved = {name: value.to(device, non_blocking=non_blocking) for name, value in tensors}
        return Pass(self | moved, self._example_scale, self.fate)


def watched(passes: Iterator[Pass]) -> Iterator[Pass]:
    """Once the loop is done with a pass: was it trained without its scale?"""
    for batch in passes:
        is_whole_step = dict.get(batch, LOSS_SCALE) == 1
        batch.fate.clear()
        _fates[:] = [batch.fate]
        try:
            yield batch
        finally:
            _fates.clear()
        if is_whole_step or _SCALED in batch.fate or LOSS_SCALE not in batch:
            continue
        if "loss" in batch.fate:
            raise SetupError(
                "this pass was trained without its loss_scale, so the step's gradient is too large: "
                "call model(**batch), or multiply the loss by batch['loss_scale']"
            )
        if "logits" in batch.fate:
            message = "a loss of your own must be multiplied by batch['loss_scale'] or by batch.example_scale"
            warnings.warn(message, stacklevel=2)


def loss_scales(batches: Sequence[Batch], ranks: Ranks) -> list[float]:
    """Each batch's share of its step's items, times the ranks, whose gradients are averaged. All must call it.

    A label that would be predicted from the padding on its left is masked, in place.
    """
    own = np.array([[0, 0, 0] if isinstance(batch, IdleBatch) else _counts(batch) for batch in batches])
    labels, shifted_labels, copies = np.sum(ranks.gather(own.sum(axis=0)), axis=0)
    # Where the labels are the tokens, the model predicts each from the one before.
    if 2 * copies <= labels:
        return list((own[:, 0] * ranks.count / max(labels, 1)).tolist())
    for batch in filter(_may_shift, batches):
        batch[c.LABELS] = _predictable_labels(batch)
    return list((own[:, 1] * ranks.count / max(shifted_labels, 1)).tolist())


def _counts(batch: Batch) -> tuple[int, int, int]:
    """What its loss is a mean over, the same if the model shifts the labels, and the labels that copy their token."""
    items = int(batch[LOSS_ITEMS].sum()) if LOSS_ITEMS in batch else count_trained(batch, shifts_labels=False)
    if not _may_shift(batch):
        return items, items, 0
    shifted = count_trained({c.LABELS: _predictable_labels(batch)}, shifts_labels=True)
    return items, shifted, int((batch[c.INPUT_IDS] == batch[c.LABELS]).sum())


def _may_shift(batch: Batch) -> bool:
    """``PackedCollator`` knows its model, and has masked the labels that nothing predicts."""
    is_aligned = has_token_labels(batch) and getattr(batch.get(c.INPUT_IDS), "shape", None) == batch[c.LABELS].shape
    return is_aligned and SEGMENT_IDS not in batch and "decoder_input_ids" not in batch


def _predictable_labels(batch: Batch) -> torch.Tensor:
    real, labels = padding_mask(batch), batch[c.LABELS]
    return labels if real is None else labels.masked_fill(~torch.nn.functional.pad(real, (1, -1), value=True), c.IGNORE)


def call_model(call: Callable[..., Any], model: torch.nn.Module, /, *arguments: Any, **inputs: Any) -> Any:
    if LOSS_SCALE not in inputs and MUST_SHARE not in inputs:
        return _noting("loss", call(model, *arguments, **inputs))
    scale, installation = inputs.pop(LOSS_SCALE, 1), installation_of(model) if inputs.pop(MUST_SHARE, False) else None
    sharing = [installation.options] if installation and installation.options.sharing != Sharing.NEVER else []
    with setting_all((options, {"sharing": Sharing.ALWAYS}) for options in sharing):
        outputs = call(model, *arguments, **inputs)
    if isinstance(outputs, MutableMapping) and outputs.get("loss") is not None:
        outputs["loss"] = _scaled(outputs["loss"], scale)
        return _noting(_SCALED, outputs)
    if isinstance(outputs, tuple) and _is_loss(outputs[0]):
        return (_scaled(outputs[0], scale), *outputs[1:])
    return _scaled(outputs, scale) if _is_loss(outputs) else outputs


def _noting(fate_of_loss: str, outputs: Any) -> Any:
    if torch.compiler.is_compiling() or not _fates or not isinstance(outputs, Mapping):
        return outputs
    for name, fate in (("loss", fate_of_loss), ("logits", "logits")):
        if getattr(outputs.get(name), "requires_grad", False):
            outputs[name].register_hook(lambda _, fate=fate, noted=_fates[0]: noted.add(fate))
    return outputs


def _is_loss(value: Any) -> bool:
    return torch.is_tensor(value) and not value.ndim


def _scaled(loss: torch.Tensor, scale: float) -> torch.Tensor:
    """The mean over no labels is NaN."""
    return (loss if scale else torch.nan_to_num(loss)) * scale
