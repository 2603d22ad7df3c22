"""The second half of a probe: which tokens and positions a causal model can be spared."""

from dataclasses import replace

import torch
from transformers import PreTrainedModel

from hf_packing.core import columns as c
from hf_packing.training.collators.rows import Batch
from hf_packing.training.isolation.behaviour import Behaviour, Method, Options
from hf_packing.training.isolation.install import install, uninstall
from hf_packing.training.isolation.losses import LOSS_ONLY
from hf_packing.training.isolation.running import error_of, outputs_of, tolerance_of


def with_savings(model: PreTrainedModel, behaviour: Behaviour, ids: torch.Tensor) -> Behaviour:
    """Each is tried on a padded batch, beside the model as it is. ``ids`` are two rows of 16 or more tokens."""
    if not behaviour.causal:
        return behaviour
    # A long branch, a short one, and one that shares nothing.
    rows = torch.stack([ids[0], ids[0], ids[0], ids[1]])[:, :16].to(model.device)
    rows[1, 3:], rows[2, 10:] = rows[3, 3:], rows[3, 10:]
    mask = (torch.arange(16) < torch.tensor([[16], [11], [14], [7]])).to(rows)
    hopeful = replace(behaviour, shares_prefixes=True, counts_left_padding=True, skips_untrained=True)
    shares = behaviour.method == Method.LAYERS and _has_same_outputs(model, hopeful, rows, mask)
    behaviour = replace(
        behaviour,
        shares_prefixes=shares,
        counts_left_padding=shares and _has_same_outputs(model, hopeful, rows, mask.flip(1)),
    )
    labels = rows.masked_fill(torch.arange(16, device=rows.device) % 3 == 0, c.IGNORE).roll(1, dims=0)
    batch = {c.INPUT_IDS: rows, c.LABELS: labels}
    return replace(behaviour, skips_untrained=_has_same_loss(model, replace(behaviour, skips_untrained=True), batch))


def _has_same_outputs(model: PreTrainedModel, behaviour: Behaviour, ids: torch.Tensor, mask: torch.Tensor) -> bool:
    batch = {c.INPUT_IDS: ids, c.ATTENTION_MASK: mask}
    if model.can_generate():  # a head that is nested in another may compute the loss on what it is given
        batch[c.LABELS] = ids.masked_fill(mask.cumsum(1) * mask < 2, c.IGNORE)
    try:
        expected = outputs_of(model, batch)
        install(model, behaviour, Options(share_prefixes=True, skip_padding=True))
        return error_of(outputs_of(model, batch)[mask == 1], expected[mask == 1]) <= tolerance_of(model)
    except Exception:  # whatever the model's own code makes of a tree
        return False
    finally:
        uninstall(model)


def _has_same_loss(model: PreTrainedModel, behaviour: Behaviour, batch: Batch) -> bool:
    try:
        expected = model(**batch).loss
        install(model, behaviour, Options(share_prefixes=False))
        outputs = model(**batch, **{LOSS_ONLY: True})
        # A loss is a mean, which hides much, so it is held to a tenth of the tolerance.
        return outputs.logits is None and bool(abs(outputs.loss / expected - 1) <= tolerance_of(model) / 10)
    except Exception:  # it has no such head, or one that needs every position
        return False
    finally:
        uninstall(model)
