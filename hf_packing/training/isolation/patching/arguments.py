"""What the arguments of a model's call say, and the calls that are refused."""

import torch
from transformers import PreTrainedModel

from hf_packing.compat.torch import compiling_one_graph, is_replica
from hf_packing.core import columns as c
from hf_packing.core.errors import IsolationError
from hf_packing.training.batches.layout import FLASH_ARGUMENTS, SEGMENT_IDS, Batch, infer_segments, may_show_boundaries
from hf_packing.training.batches.loss import LOSS_ITEMS, STEP_ITEMS, WEIGHT_BITS
from hf_packing.training.batches.transfers import HostCopies
from hf_packing.training.isolation.attention.call import Call

#: The arguments of a call that may share. Any other, such as pixels or ``is_causal``, may tell equal ids apart.
_KNOWN = {c.INPUT_IDS, c.POSITION_IDS, c.ATTENTION_MASK, SEGMENT_IDS, *FLASH_ARGUMENTS}
_KNOWN |= {c.LABELS, "shift_labels", c.LOSS_WEIGHTS, WEIGHT_BITS, LOSS_ITEMS, STEP_ITEMS, "loss_only"}
_KNOWN |= {"use_cache", "return_dict", "logits_to_keep", "output_hidden_states", "output_router_logits"}
_KNOWN |= {"output_attentions"}  # if true, it needs whole rows, which rules a tree out
_KNOWN |= {"fused_lm_head", "router_aux_loss_coef", "support_ids", "score_ids", "margin"}  # TRL's
#: What the host plans a call from.
_PLANNED_FROM = (c.INPUT_IDS, c.POSITION_IDS, c.ATTENTION_MASK, SEGMENT_IDS, c.LABELS, FLASH_ARGUMENTS[0])
_CACHES = ("cache", "past_key_values", "cache_params")
LOST_BOUNDARIES = (
    "these input_ids are packs, but the call has lost their boundaries, so the examples would see each other: "
    "pass the whole batch, as in model(**batch), or at least its segment_ids"
)


def host_copies_for(inputs: Batch) -> HostCopies:
    tensors: list[torch.Tensor] = [inputs[name] for name in _PLANNED_FROM if torch.is_tensor(inputs.get(name))]
    return HostCopies([tensor for tensor in tensors if tensor.ndim <= 3])


def is_only_text(inputs: Batch) -> bool:
    """Whether equal ids at equal positions, after equal prefixes, have equal outputs."""
    given = {name for name, value in inputs.items() if value is not None}
    return not has_image_positions(inputs) and c.INPUT_IDS in given and given <= _KNOWN


def refuse_packs_in_classifier(inputs: Batch, call: Call) -> None:
    tokens = tokens_in(inputs)
    if compiling_one_graph() or tokens is None or has_image_positions(inputs) or not may_show_boundaries(inputs):
        return
    if (call.on_host(infer_segments(inputs, tokens.shape[:2])) > 1).any():
        raise IsolationError("this head would give one output for a whole pack: make the batch with PackedCollator")


def has_image_positions(inputs: Batch) -> bool:
    """Those of text are one for each token."""
    return getattr(inputs.get(c.POSITION_IDS), "ndim", 2) != 2


def tokens_in(inputs: Batch) -> torch.Tensor:
    return inputs.get(c.INPUT_IDS) if inputs.get("inputs_embeds") is None else inputs["inputs_embeds"]


def real_on_host(call: Call, inputs: Batch) -> torch.Tensor:
    mask = inputs.get(c.ATTENTION_MASK)
    return (
        torch.ones(inputs[c.INPUT_IDS].shape, dtype=torch.bool, device="cpu")
        if mask is None
        else call.on_host(mask) != 0
    )


def is_ordinary(inputs: Batch) -> bool:
    """Nothing is changed for ``generate``."""
    is_generating = isinstance(inputs.get("logits_to_keep"), int) and inputs["logits_to_keep"] == 1
    return not is_generating and not has_own_mask(inputs) and is_plain(inputs)


def is_padding_only(real: torch.Tensor, labels: torch.Tensor | None) -> bool:
    """Whether each row is one run of tokens, and no loss depends on the outputs at its padding. On the host."""
    runs = torch.diff(real.long(), prepend=real.new_zeros(len(real), 1)).clamp(min=0).sum(dim=1)
    if (runs > 1).any() or not runs.any():
        return False
    if labels is None or labels.shape != real.shape:
        return True
    return not ((labels[:, 1:] != c.IGNORE) & ~real[:, :-1]).any()


def has_own_mask(inputs: Batch) -> bool:
    """Then the caller has said who sees whom."""
    mask = inputs.get(c.ATTENTION_MASK)
    return mask is not None and getattr(mask, "ndim", None) != 2


def is_plain(inputs: Batch) -> bool:
    """Whether a call has no cache, and no positions of a model's own kind."""
    positions = inputs.get(c.POSITION_IDS)
    has_text_positions = positions is None or positions.ndim == 2 or (positions.ndim == 3 and len(positions) == 4)
    return has_text_positions and all(inputs.get(name) is None for name in _CACHES)


def check_flash_boundaries(module: PreTrainedModel, inputs: Batch, call: Call) -> None:
    edges = inputs.get(FLASH_ARGUMENTS[0])
    if edges is None or torch.compiler.is_compiling():
        return
    edges, count = call.on_host(edges).tolist(), tokens_in(inputs).shape[:2].numel()
    if is_replica(module) or edges[:1] != [0] or edges[-1] != count:
        raise IsolationError(
            "cu_seq_lens_q no longer fits the batch. DataParallel, context parallelism and accelerate's dispatcher "
            "cut it up, so with FlashAttention use DDP or FSDP, and dispatch_batches=False"
        )
