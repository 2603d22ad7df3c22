"""Whether a tree of prefixes saves more than it costs on a device."""

import torch
from transformers import PreTrainedModel

from hf_packing.compat.transformers import attention_implementation
from hf_packing.core.ragged import Ints
from hf_packing.training.isolation.attention.call import Call
from hf_packing.training.isolation.attention.kernels import has_one_call
from hf_packing.training.isolation.attention.tree import Prefixes, PrefixTree
from hf_packing.training.isolation.behaviour import Options, Sharing
from hf_packing.training.isolation.patching.layers import has_neftune

#: Leaving out less padding than this share of a batch does not pay for moving the rest.
_LEAST_PADDING = 0.05
#: What one gathered key costs on a CPU, in tokens computed.
_CPU_KEY_COST = 0.05
#: The same on an accelerator, times the model's width. A key and a value of that width move about 60 bytes for each
#: of its entries, forward and back; a card does 200 operations in the time of a byte; a token takes 72 * width**2.
_KEY_COST_TIMES_WIDTH = 60 * 200 / 72
#: A narrow model's own layers wait for memory too.
_MOST_KEY_COST = 0.1


def best_tree(
    call: Call, ids: Ints, positions: Ints, backbone: PreTrainedModel, options: Options, device: torch.device
) -> PrefixTree | None:
    """None if the batch is better run as it is."""
    if options.sharing != Sharing.NEVER:
        prefixes = Prefixes(call.layout, ids, positions)
        cost = 0 if options.saves_at_any_cost else prefixes.gathered * key_cost(backbone, device)
        # In a pack, the size of NEFTune's noise follows each example's length, so the copies are not alike.
        pays = prefixes.saved >= cost and not (call.has_packs and has_neftune(backbone))
        if pays or (prefixes.saved > 0 and options.sharing == Sharing.ALWAYS):
            return PrefixTree(prefixes, device)
    padding, least = 1 - call.layout.lengths.sum() / len(ids), 0 if options.saves_at_any_cost else _LEAST_PADDING
    skips_padding = options.skips_unused and not call.has_packs and padding >= least
    return PrefixTree(Prefixes(call.layout), device) if skips_padding else None


def key_cost(backbone: PreTrainedModel, device: torch.device) -> float:
    """Of gathering one key in each layer, in tokens computed."""
    config = backbone.config
    width, heads = getattr(config, "hidden_size", None), getattr(config, "num_attention_heads", None)
    if device.type == "cpu" or not isinstance(width, int) or not isinstance(heads, int):
        return _CPU_KEY_COST
    # Only a kernel takes grouped heads as they are. Under a mask, each head gets a copy.
    key_heads = getattr(config, "num_key_value_heads", None)
    if not isinstance(key_heads, int) or not has_one_call(attention_implementation(config), device, backbone.dtype):
        key_heads = heads
    return min(_KEY_COST_TIMES_WIDTH / width * key_heads / heads, _MOST_KEY_COST)
