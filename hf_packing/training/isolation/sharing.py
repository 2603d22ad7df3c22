"""Deciding whether a batch is run as a tree of its distinct prefixes."""

import torch
from transformers import PreTrainedModel

from hf_packing.core import columns as c
from hf_packing.training.collators.rows import Batch
from hf_packing.training.isolation.attention import PackedCall
from hf_packing.training.isolation.behaviour import Options
from hf_packing.training.isolation.kernels import FLASH_ARGUMENTS
from hf_packing.training.isolation.tree import PrefixTree

#: A tree is used if it leaves out this share of the tokens. Below it, gathering costs what is saved.
_WORTH = 0.05
#: The arguments that a call may have. Any other, such as pixels or ``is_causal``, may tell equal ids apart.
_KNOWN = {c.INPUT_IDS, c.POSITION_IDS, c.ATTENTION_MASK, "is_real_token", *FLASH_ARGUMENTS}
_KNOWN |= {c.LABELS, "shift_labels", c.LOSS_WEIGHTS, "tokens_per_example", "num_items_in_batch", "loss_only"}
_KNOWN |= {"use_cache", "return_dict", "logits_to_keep", "output_hidden_states", "output_router_logits"}
_KNOWN |= {"output_attentions"}  # if true, it needs whole rows, which rules a tree out
_KNOWN |= {"fused_lm_head", "router_aux_loss_coef", "support_ids", "score_ids"}  # TRL's


def takes_a_tree(inputs: Batch) -> bool:
    given = {name for name, value in inputs.items() if value is not None}
    return c.INPUT_IDS in given and given <= _KNOWN


def is_padding_only(real: torch.Tensor, labels: torch.Tensor | None) -> bool:
    """Whether each row is one run of tokens, and no loss depends on the outputs at its padding."""
    runs = torch.diff(real.long(), prepend=real.new_zeros(len(real), 1)).clamp(min=0).sum(dim=1)
    if (runs > 1).any() or not runs.any():
        return False
    if labels is None or labels.shape != real.shape:
        return True
    return not ((labels[:, 1:] != c.IGNORE) & ~real[:, :-1].to(labels.device)).any()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def tree_for(
    call: PackedCall, ids: torch.Tensor, backbone: PreTrainedModel, options: Options, is_padded: bool, always: bool
) -> PrefixTree | None:
    """None if the batch is better run as it is. With ``always``, there is a tree even if it saves nothing."""
    tokens, positions = [tensor.cpu().numpy().ravel() for tensor in (ids, call.positions)]
    real, forced = int(call.layout.lengths.sum()), options.share_prefixes is True
    if options.share_prefixes is not False:
        tree = PrefixTree(call.layout, tokens, positions, share=True)
        saved = real - len(tree)
        if (saved > 0 and forced) or (saved >= _WORTH * real and not _is_random(backbone)):
            return tree
    if always or (is_padded and options.skip_padding and real <= (1 - _WORTH) * ids.numel()):
        return PrefixTree(call.layout, tokens, positions, share=False)
    return None


def _is_random(backbone: PreTrainedModel) -> bool:
    """Whether each copy of a prefix would get noise of its own: dropout, a router's jitter, or NEFTune."""
    for module in backbone.modules():
        if not module.training:
            continue
        if isinstance(module, torch.nn.Dropout) and module.p > 0:
            return True
        for name, rate in vars(module).items():
            if type(rate) in (int, float) and rate > 0 and any(word in name for word in ("drop", "jitter", "noise")):
                return True
    return False
