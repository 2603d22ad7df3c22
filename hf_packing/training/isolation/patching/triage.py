"""Telling how a call of a prepared model is run: as packs, as a tree of its prefixes, or as it came."""

from collections import Counter

import torch
from transformers import AttentionMaskInterface, PreTrainedModel

from hf_packing.compat.torch import compiling_one_graph, is_replica
from hf_packing.compat.transformers import attention_implementation
from hf_packing.core import columns as c
from hf_packing.core.errors import IsolationError, SetupError
from hf_packing.training.batches.layout import SEGMENT_IDS, Batch, infer_segments, padding_mask, text_positions
from hf_packing.training.batches.loss import LOSS_ITEMS, STEP_ITEMS, WEIGHT_BITS
from hf_packing.training.batches.marks import MarkedIds
from hf_packing.training.isolation.attention.dispatch import Call
from hf_packing.training.isolation.attention.kernels import FLASH_ARGUMENTS
from hf_packing.training.isolation.attention.tree import PrefixTree
from hf_packing.training.isolation.behaviour import Behaviour, Method, Options, Sharing
from hf_packing.training.isolation.model_parts import first_position, is_classifier
from hf_packing.training.isolation.patching.layers import has_neftune, mixers_in, rope_limit

#: The arguments of a call that may share. Any other, such as pixels or ``is_causal``, may tell equal ids apart.
_KNOWN = {c.INPUT_IDS, c.POSITION_IDS, c.ATTENTION_MASK, SEGMENT_IDS, *FLASH_ARGUMENTS}
_KNOWN |= {c.LABELS, "shift_labels", c.LOSS_WEIGHTS, WEIGHT_BITS, LOSS_ITEMS, STEP_ITEMS, "loss_only"}
_KNOWN |= {"use_cache", "return_dict", "logits_to_keep", "output_hidden_states", "output_router_logits"}
_KNOWN |= {"output_attentions"}  # if true, it needs whole rows, which rules a tree out
_KNOWN |= {"fused_lm_head", "router_aux_loss_coef", "support_ids", "score_ids", "margin"}  # TRL's
_CACHES = ("cache", "past_key_values", "cache_params")
GIVEN, COMPUTED = "given", "computed"
_MASK_BUILDERS = AttentionMaskInterface()
LOST_BOUNDARIES = (
    "these input_ids are packs, but the call has lost their boundaries, so the examples would see each other: "
    "pass the whole batch, as in model(**batch), or at least its segment_ids"
)


class Triage:
    """For one model. ``path`` leads from it to its backbone."""

    def __init__(self, behaviour: Behaviour, options: Options, path: list[PreTrainedModel]) -> None:
        self.behaviour = behaviour
        self.options = options
        self.backbone = path[-1]
        self.config = path[-1].config
        self.has_mixers = behaviour.method == Method.LAYERS and any(mixers_in(path[-1]))
        self.is_classifier = is_classifier(path[0])
        self.first_position = first_position(self.config, behaviour.counts_from_padding)
        self.rope_limit = rope_limit(self.config)
        #: For a trainer's logs: the tokens that calls with gradients were ``GIVEN``, and those that they ``COMPUTED``.
        self.tokens: Counter[str] | None = None

    def call_for(self, module: PreTrainedModel, inputs: Batch) -> Call:
        """Takes the mark off the ids in ``inputs``."""
        ids = inputs.get(c.INPUT_IDS)
        if isinstance(ids, MarkedIds):
            if ids.has_images and inputs.get("pixel_values") is None:
                raise SetupError("these input_ids have images, but the call has lost their pixels: pass the batch")
            inputs[c.INPUT_IDS] = ids.unmarked
        if self.is_classifier:
            refuse_packs_in_classifier(inputs)
            # Where padding changes the outputs, only the collator's mark asks for each example as it is alone.
            saves = self.options.skips_unused and not self.options.is_bypassed and not self.behaviour.shares_prefixes
            if isinstance(ids, MarkedIds) if self.behaviour.method == Method.UNPADDED else saves:
                return (None if compiling_one_graph() else self._call_in_groups(inputs)) or Call(self.config)
        if self.options.is_bypassed:
            return Call(self.config)
        call = self._call_on_packs(module, inputs, is_marked=isinstance(ids, MarkedIds) and ids.has_packs)
        if call is None and self._may_compress_padded(inputs):
            call = self._call_on_padded(inputs)
        return call or Call(self.config)

    def method(self) -> Method:
        if self.behaviour.method == Method.LAYERS and attention_implementation(self.config) not in _MASK_BUILDERS:
            return Method.PADDED  # the user's own attention function, which transformers gives no mask
        return self.behaviour.method

    def takes_trees(self) -> bool:
        """Whether a call with the usual arguments can be run as a tree."""
        return self._may_share({c.INPUT_IDS: True})

    def count(self, call: Call, given: int, computed: int | None = None) -> None:
        """Once for each call. A compiled model counts only where it has left its graph anyway."""
        if self.tokens is not None and torch.is_grad_enabled() and not call.is_counted:
            self.tokens.update({GIVEN: given, COMPUTED: given if computed is None else computed})
        call.is_counted = True

    def _call_on_packs(self, module: PreTrainedModel, inputs: Batch, is_marked: bool) -> Call | None:
        segments, positions = inputs.get(SEGMENT_IDS), inputs.get(c.POSITION_IDS)
        tokens = inputs.get(c.INPUT_IDS) if inputs.get("inputs_embeds") is None else inputs["inputs_embeds"]
        if tokens is None or has_own_mask(inputs):
            return None
        if segments is None and positions is not None and _is_plain(inputs):
            segments = self._inferred_segments(inputs, tokens, is_marked)
        if segments is None:
            if is_marked:
                raise IsolationError(LOST_BOUNDARIES)
            return None
        if segments.shape != tokens.shape[:2] or not _is_plain(inputs):
            raise IsolationError(
                "segment_ids no longer describe this call: its tokens were cut or added to after collating, or it "
                "has a cache, as under prompt and prefix tuning. Use dataset.bucket(...) with PaddingCollator for those"
            )
        _check_flash_boundaries(module, inputs, tokens)
        call = Call(self.config, segments)
        if positions is None:
            positions = call.layout.positions(self.first_position).to(tokens.device)
        call.positions, call.has_packs = text_positions(positions).expand(len(tokens), -1), True
        call.has_images, call.method = inputs.get("pixel_values") is not None, self.method()
        # In one graph the values cannot be looked at, but a mask for whole rows is right for any.
        is_flash = "flash" in attention_implementation(self.config)
        if compiling_one_graph() and is_flash and self.behaviour.finds_examples:
            return None
        call.whole = compiling_one_graph() or self._needs_whole_mask(inputs)
        if self._may_share(inputs):
            call.tree = self._tree_for(call, tokens)
        return call

    def _inferred_segments(self, inputs: Batch, tokens: torch.Tensor, is_marked: bool) -> torch.Tensor | None:
        """None unless another collator has made packs."""
        use_cache = inputs.get("use_cache")
        if use_cache is None:
            use_cache = self.behaviour.causal and getattr(self.config, "use_cache", False)
        segments, has_mask = infer_segments(inputs, tokens.shape[:2]), inputs.get(c.ATTENTION_MASK) is not None
        if compiling_one_graph():
            return segments if is_marked or not (has_mask or self.behaviour.finds_examples) else None
        # Even with one example in each row, so that all ranks make the same calls.
        is_for_packs = not has_mask and not use_cache and not is_marked
        return segments if is_for_packs or (segments > 1).any() else None

    def _needs_whole_mask(self, inputs: Batch) -> bool:
        implementation = attention_implementation(self.config)
        by_example = implementation in ("sdpa", "eager") and not inputs.get("output_attentions")
        return self.method() == Method.LAYERS and not by_example and "flash" not in implementation

    def _may_share(self, inputs: Batch) -> bool:
        is_asked_for = self.options.sharing == Sharing.ALWAYS or self.options.skips_unused
        if not self.behaviour.shares_prefixes or (self.options.sharing == Sharing.NEVER and not is_asked_for):
            return False
        # A tree's length changes with each batch, and those who compile have often padded to avoid that.
        if torch.compiler.is_compiling() and (not is_asked_for or compiling_one_graph()):
            return False
        if self.method() != Method.LAYERS or self._needs_whole_mask(inputs):  # flex attention is compiled, too
            return False
        given = {name for name, value in inputs.items() if value is not None}
        has_text_positions = getattr(inputs.get(c.POSITION_IDS), "ndim", 2) == 2
        is_causal = bool(getattr(self.config, "is_causal", True))
        return is_causal and has_text_positions and c.INPUT_IDS in given and given <= _KNOWN

    def _may_compress_padded(self, inputs: Batch) -> bool:
        """Whether an ordinary batch may be run as a tree. Nothing is changed for ``generate``."""
        is_generating = isinstance(inputs.get("logits_to_keep"), int) and inputs["logits_to_keep"] == 1
        if is_generating or has_own_mask(inputs) or not _is_plain(inputs) or not self._may_share(inputs):
            return False
        use_cache = inputs.get("use_cache")
        if self.options.skips_unused:
            return not use_cache
        is_training = inputs.get(c.LABELS) is not None or (self.backbone.training and torch.is_grad_enabled())
        if use_cache is None:
            use_cache = getattr(self.config, "use_cache", False) and not is_training
        # With mixers, a rank that shared would make other calls than one that did not.
        is_allowed = self.options.sharing == Sharing.IN_ANY_BATCH and not self.has_mixers
        return not use_cache and (is_allowed or self.options.sharing == Sharing.ALWAYS)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _call_on_padded(self, inputs: Batch) -> Call | None:
        ids, real, positions = inputs[c.INPUT_IDS], padding_mask(inputs), inputs.get(c.POSITION_IDS)
        real = torch.ones_like(ids, dtype=torch.bool) if real is None else real
        if not self.padding_is_unread(ids, real, inputs.get(c.LABELS)):
            return None
        if positions is None:
            if not self.behaviour.counts_left_padding and not real[:, 0].all():
                return None
            positions = self.first_position + torch.arange(real.shape[1], device=real.device)
        call = Call(self.config, real.long(), positions.expand(real.shape))
        call.tree = self._tree_for(call, ids)
        call = call if call.tree is not None else Call(self.config)
        call.is_counted = True
        return call

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _call_in_groups(self, inputs: Batch) -> Call | None:
        """For a classifier whose backbone takes no tree. Its head still gets a padded row for each example."""
        real, tensors = padding_mask(inputs), {name for name, value in inputs.items() if torch.is_tensor(value)}
        is_usual = tensors <= {c.INPUT_IDS, c.ATTENTION_MASK, c.TOKEN_TYPE_IDS, c.LABELS, STEP_ITEMS}
        if real is None or not is_usual or inputs.get("output_attentions") or not real[:, 0].all():
            return None
        call = Call(self.config, real.long())
        call.method = Method.PADDED if self.behaviour.method == Method.LAYERS else self.behaviour.method
        return call if self.padding_is_unread(inputs[c.INPUT_IDS], real, None) else None

    def padding_is_unread(self, ids: torch.Tensor, real: torch.Tensor, labels: torch.Tensor | None) -> bool:
        if self.is_classifier:  # a causal one takes the last token that is not the config's padding token
            pad_id = getattr(self.config, "pad_token_id", None)
            is_found = not self.behaviour.causal or real.all() or (pad_id is not None and (ids[~real] == pad_id).all())
            return bool(is_found) and is_padding_only(real, None)
        # A loss that is not shown here often predicts a row's first token from the padding on its left.
        is_known = labels is not None or self.options.rows_begin_with_prompts or self.options.sharing == Sharing.ALWAYS
        if not is_known and not real[:, 0].all():
            return False
        return is_padding_only(real, labels)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _tree_for(self, call: Call, ids: torch.Tensor) -> PrefixTree | None:
        tree = self._best_tree(call, ids)
        self.count(call, ids.numel(), None if tree is None else len(tree))
        return tree

    def _best_tree(self, call: Call, ids: torch.Tensor) -> PrefixTree | None:
        """None if the batch is better run as it is."""
        tokens, positions = [tensor.cpu().numpy().ravel() for tensor in (ids, call.positions)]
        if self.rope_limit is not None and positions.max() >= self.rope_limit:  # a prefix then depends on what follows
            return None
        real, options = int(call.layout.lengths.sum()), self.options
        if options.sharing != Sharing.NEVER:
            tree = PrefixTree(call.layout, tokens, positions, share=True)
            saved, is_forced = real - len(tree), options.sharing == Sharing.ALWAYS
            # In a pack, the size of NEFTune's noise follows each example's length, so the copies are not alike.
            is_alike = not (call.has_packs and has_neftune(self.backbone))
            if (saved > 0 and is_forced) or (saved >= options.least_saving * real and is_alike):
                return tree
        has_padding = options.skips_unused and real <= (1 - options.least_saving) * ids.numel()
        # With mixers, every rank must make the same calls.
        is_wanted = not call.has_packs and (has_padding or self.has_mixers)
        return PrefixTree(call.layout, tokens, positions, share=False) if is_wanted else None


def refuse_packs_in_classifier(inputs: Batch) -> None:
    positions = None if compiling_one_graph() else inputs.get(c.POSITION_IDS)
    if positions is not None and positions.ndim == 2 and (infer_segments(inputs, positions.shape) > 1).any():
        raise IsolationError("this head would give one output for a whole pack: make the batch with PackedCollator")


def is_padding_only(real: torch.Tensor, labels: torch.Tensor | None) -> bool:
    """Whether each row is one run of tokens, and no loss depends on the outputs at its padding."""
    runs = torch.diff(real.long(), prepend=real.new_zeros(len(real), 1)).clamp(min=0).sum(dim=1)
    if (runs > 1).any() or not runs.any():
        return False
    if labels is None or labels.shape != real.shape:
        return True
    return not ((labels[:, 1:] != c.IGNORE) & ~real[:, :-1].to(labels.device)).any()


def has_own_mask(inputs: Batch) -> bool:
    """Then the caller has said who sees whom."""
    mask = inputs.get(c.ATTENTION_MASK)
    return mask is not None and getattr(mask, "ndim", None) != 2


def _is_plain(inputs: Batch) -> bool:
    """Whether a call has no cache, and no positions of a model's own kind."""
    positions = inputs.get(c.POSITION_IDS)
    has_text_positions = positions is None or positions.ndim == 2 or (positions.ndim == 3 and len(positions) == 4)
    return has_text_positions and all(inputs.get(name) is None for name in _CACHES)


def _check_flash_boundaries(module: PreTrainedModel, inputs: Batch, tokens: torch.Tensor) -> None:
    edges = inputs.get(FLASH_ARGUMENTS[0])
    if edges is None or torch.compiler.is_compiling():
        return
    if is_replica(module) or not len(edges) or int(edges[0]) != 0 or int(edges[-1]) != tokens.shape[:2].numel():
        raise IsolationError(
            "cu_seq_lens_q no longer fits the batch. DataParallel, context parallelism and accelerate's dispatcher "
            "cut it up, so with FlashAttention use DDP or FSDP, and dispatch_batches=False"
        )
