"""How ``model(**batch).loss`` becomes a pass's part of its step's mean, in any model, prepared or not.

Many heads ignore ``num_items_in_batch``. So a batch says what its mean is to be multiplied by, and a patch of the
model's ``__call__`` takes that out of the arguments and applies it.
"""

from collections.abc import Callable, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch

from hf_packing.core import columns as c
from hf_packing.core.attributes import setting_all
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
        return call(model, *arguments, **inputs)
    scale, installation = inputs.pop(LOSS_SCALE, 1), installation_of(model) if inputs.pop(MUST_SHARE, False) else None
    sharing = [installation.options] if installation and installation.options.sharing != Sharing.NEVER else []
    with setting_all((options, {"sharing": Sharing.ALWAYS}) for options in sharing):
        outputs = call(model, *arguments, **inputs)
    if isinstance(outputs, MutableMapping) and outputs.get("loss") is not None:
        outputs["loss"] = _scaled(outputs["loss"], scale)
    elif isinstance(outputs, tuple) and _is_loss(outputs[0]):
        return (_scaled(outputs[0], scale), *outputs[1:])
    return _scaled(outputs, scale) if _is_loss(outputs) else outputs


def _is_loss(value: Any) -> bool:
    return torch.is_tensor(value) and not value.ndim


def _scaled(loss: torch.Tensor, scale: float) -> torch.Tensor:
    """The mean over no labels is NaN."""
    return (loss if scale else torch.nan_to_num(loss)) * scale
