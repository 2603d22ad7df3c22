"""Telling what a call of a prepared model is: packs, a padded batch that can be run as a tree, or neither."""

import torch
from transformers import AttentionMaskInterface, PreTrainedModel

from hf_packing.compat.torch import compiling_one_graph, is_replica
from hf_packing.compat.transformers import attention_implementation
from hf_packing.core import columns as c
from hf_packing.core.errors import IsolationError
from hf_packing.training.collators.rows import Batch
from hf_packing.training.isolation.attention import PackedCall, is_declined
from hf_packing.training.isolation.behaviour import Behaviour, Method, Options
from hf_packing.training.isolation.heads import is_classifier
from hf_packing.training.isolation.kernels import FLASH_ARGUMENTS
from hf_packing.training.isolation.layout import has_restarts, segments_of, text_positions
from hf_packing.training.isolation.mixers import mixers_in
from hf_packing.training.isolation.parts import first_position
from hf_packing.training.isolation.sharing import is_padding_only, takes_a_tree, tree_for
from hf_packing.training.isolation.tensors import PackedIds

_CACHES = ("cache", "past_key_values", "cache_params")
_MASK_BUILDERS = AttentionMaskInterface()


class Triage:
    """For one model. ``path`` leads from it to its backbone."""

    def __init__(self, behaviour: Behaviour, options: Options, path: list[PreTrainedModel]) -> None:
        self.behaviour = behaviour
        self.options = options
        self.backbone = path[-1]
        self.config = path[-1].config
        self.has_mixers = behaviour.method == Method.LAYERS and any(mixers_in(path[-1]))
        self.is_classifier = is_classifier(path[0])

    def is_worth_a_look(self, inputs: Batch) -> bool:
        """By the names of the arguments alone, so that most ordinary calls cost nothing."""
        return inputs.get(c.POSITION_IDS) is not None or self._may_be_compressed(inputs)

    def call_for(self, module: PreTrainedModel, inputs: Batch) -> PackedCall | None:
        """None if the batch is to be run as it is."""
        call = self._call_on_packs(module, inputs)
        return self._call_on_padded(inputs) if call is None and self._may_be_compressed(inputs) else call

    def method(self) -> Method:
        if self.behaviour.method == Method.LAYERS and attention_implementation(self.config) not in _MASK_BUILDERS:
            return Method.PADDED  # the user's own attention function, which transformers gives no mask
        return self.behaviour.method

    def _call_on_packs(self, module: PreTrainedModel, inputs: Batch) -> PackedCall | None:
        """None for an ordinary batch."""
        positions, mask = inputs.get(c.POSITION_IDS), inputs.get(c.ATTENTION_MASK)
        tokens = inputs.get(c.INPUT_IDS) if inputs.get("inputs_embeds") is None else inputs["inputs_embeds"]
        if tokens is None or positions is None or not _is_plain(inputs):
            return None
        _check_flash_boundaries(module, inputs, tokens)
        positions = text_positions(positions).expand(len(tokens), -1)
        if compiling_one_graph():  # the values cannot be looked at, but a mask for whole rows is right for any
            is_flash = "flash" in attention_implementation(self.config)
            finds_examples_itself = is_flash or self.behaviour.unprepared == "positions"
            if mask is not None or (finds_examples_itself and not isinstance(tokens, PackedIds)):
                return None
            return PackedCall(self.config, positions, segments_of(positions), whole=True)
        real = None if mask is None else mask != 0
        if not isinstance(tokens, PackedIds) and not self._is_packed(positions, real, inputs):
            return None
        call = PackedCall(self.config, positions, segments_of(positions, real), self._needs_whole_mask(inputs))
        call.has_images = inputs.get("pixel_values") is not None
        if self._may_share(inputs):
            call.tree = tree_for(call, tokens, self.backbone, self.options, is_padded=False, always=False)
        return call

    def _needs_whole_mask(self, inputs: Batch) -> bool:
        implementation = attention_implementation(self.config)
        by_example = implementation in ("sdpa", "eager") and not inputs.get("output_attentions")
        return self.method() == Method.LAYERS and not by_example and "flash" not in implementation

    def _may_share(self, inputs: Batch) -> bool:
        is_asked_for = self.options.share_prefixes or self.options.skip_padding
        if not self.behaviour.shares_prefixes or (self.options.share_prefixes is False and not is_asked_for):
            return False
        # A tree's length changes with each batch, and those who compile have often padded to avoid that.
        if torch.compiler.is_compiling() and (not is_asked_for or compiling_one_graph()):
            return False
        if getattr(inputs.get(c.POSITION_IDS), "ndim", 2) != 2:
            return False
        if self.method() != Method.LAYERS or self._needs_whole_mask(inputs):  # flex attention is compiled, too
            return False
        return bool(getattr(self.config, "is_causal", True)) and takes_a_tree(inputs)

    def _may_be_compressed(self, inputs: Batch) -> bool:
        """Whether an ordinary batch may be run as a tree. Nothing is changed for ``generate``."""
        is_generating = isinstance(inputs.get("logits_to_keep"), int) and inputs["logits_to_keep"] == 1
        if is_generating or is_declined() or not _is_plain(inputs) or not self._may_share(inputs):
            return False
        if self.options.skip_padding:
            return not inputs.get("use_cache")
        if not self.options.shares_padded:
            return False
        is_training = inputs.get(c.LABELS) is not None or (self.backbone.training and torch.is_grad_enabled())
        use_cache = inputs.get("use_cache")
        if use_cache is None:
            use_cache = getattr(self.config, "use_cache", False) and not is_training
        # With mixers, a rank that shared would make other calls than one that did not.
        return not use_cache and (self.options.share_prefixes is True or not self.has_mixers)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _call_on_padded(self, inputs: Batch) -> PackedCall | None:
        ids, mask, positions = (inputs.get(name) for name in (c.INPUT_IDS, c.ATTENTION_MASK, c.POSITION_IDS))
        real = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask != 0
        if not self._padding_is_unread(ids, real, inputs.get(c.LABELS)):
            return None
        if positions is None:
            if not self.behaviour.counts_left_padding and not real[:, 0].all():
                return None
            first = first_position(self.config, self.behaviour.counts_from_padding)
            positions = first + torch.arange(real.shape[1], device=real.device)
        call = PackedCall(self.config, positions.expand(real.shape), real.long() - 1, whole=False)
        call.tree = tree_for(call, ids, self.backbone, self.options, is_padded=True, always=self.has_mixers)
        return None if call.tree is None else call

    def _padding_is_unread(self, ids: torch.Tensor, real: torch.Tensor, labels: torch.Tensor | None) -> bool:
        if self.is_classifier:  # its head takes the last token that is not the config's padding token
            pad_id = getattr(self.config, "pad_token_id", None)
            is_found = real.all() or (pad_id is not None and (ids[~real] == pad_id).all())
            return bool(is_found) and is_padding_only(real, None)
        # A loss that is not shown here often predicts a row's first token from the padding on its left.
        if labels is None and not real[:, 0].all() and self.options.share_prefixes is not True:
            return False
        return is_padding_only(real, labels)

    def _is_packed(self, positions: torch.Tensor, real: torch.Tensor | None, inputs: Batch) -> bool:
        use_cache = inputs.get("use_cache")
        if use_cache is None:
            use_cache = self.behaviour.causal and getattr(self.config, "use_cache", False)
        if real is None and not use_cache:
            return True  # even with one example in each row, so that all ranks make the same calls
        return has_restarts(positions, real)


def _is_plain(inputs: Batch) -> bool:
    """Whether a call has no cache, and no mask or positions of a model's own kind."""
    mask, positions = inputs.get(c.ATTENTION_MASK), inputs.get(c.POSITION_IDS)
    has_plain_mask = mask is None or getattr(mask, "ndim", None) == 2
    has_text_positions = positions is None or positions.ndim == 2 or (positions.ndim == 3 and len(positions) == 4)
    return has_plain_mask and has_text_positions and all(inputs.get(name) is None for name in _CACHES)


def _check_flash_boundaries(module: PreTrainedModel, inputs: Batch, tokens: torch.Tensor) -> None:
    edges = inputs.get(FLASH_ARGUMENTS[0])
    if edges is None or torch.compiler.is_compiling():
        return
    if is_replica(module) or not len(edges) or int(edges[0]) != 0 or int(edges[-1]) != tokens.shape[:2].numel():
        raise IsolationError(
            "cu_seq_lens_q no longer fits the batch. DataParallel, context parallelism and accelerate's dispatcher "
            "cut it up, so with FlashAttention use DDP or FSDP, and dispatch_batches=False"
        )
