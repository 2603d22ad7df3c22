"""Telling how a call of a prepared model is run: as packs, as a tree of its prefixes, or as it came."""

from collections import Counter
from functools import partial

import torch
from transformers import AttentionMaskInterface, PreTrainedModel

from hf_packing.compat.torch import compiling_one_graph
from hf_packing.compat.transformers import attention_implementation
from hf_packing.core import columns as c
from hf_packing.core.errors import IsolationError, SetupError
from hf_packing.training.batches.layout import (
    SEGMENT_IDS,
    Batch,
    Layout,
    infer_segments,
    may_show_boundaries,
    padding_mask,
    text_positions,
)
from hf_packing.training.batches.loss import STEP_ITEMS
from hf_packing.training.batches.marks import MarkedIds
from hf_packing.training.isolation.attention.call import Call
from hf_packing.training.isolation.behaviour import Behaviour, Method, Options, Sharing
from hf_packing.training.isolation.model_parts import first_position, has_peers, is_classifier
from hf_packing.training.isolation.patching.arguments import (
    LOST_BOUNDARIES,
    check_flash_boundaries,
    has_image_positions,
    has_own_mask,
    host_copies_for,
    is_only_text,
    is_ordinary,
    is_padding_only,
    is_plain,
    real_on_host,
    refuse_packs_in_classifier,
    tokens_in,
)
from hf_packing.training.isolation.patching.layers import rope_limit
from hf_packing.training.isolation.patching.mixers import mixers_in
from hf_packing.training.isolation.patching.savings import best_tree

GIVEN, COMPUTED = "given", "computed"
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
        call = Call(self.config, host_copies_for(inputs))
        if self.is_classifier:
            refuse_packs_in_classifier(inputs, call)
            # Where padding changes the outputs, only the collator's mark asks for each example as it is alone.
            saves = self.options.skips_unused and not self.options.is_bypassed and not self.behaviour.shares_prefixes
            if isinstance(ids, MarkedIds) if self.behaviour.method == Method.UNPADDED else saves:
                return call if compiling_one_graph() else self._plan_groups(call, inputs)
        if self.options.is_bypassed:
            return call
        self._plan_packs(call, module, inputs, is_marked=isinstance(ids, MarkedIds) and ids.has_packs)
        if call.segments is None and self._may_compress_padded(inputs):
            self._plan_padded(call, inputs)
        elif call.segments is None and self._may_hold_packs(inputs):
            self._keep_in_step(call, tokens_in(inputs), self.method())
        elif call.has_packs and inputs.get(SEGMENT_IDS) is None and has_peers() and self._needs_cache(inputs):
            # A rank whose row is one example keeps its cache, and so can have no fillers.
            call.most_groups = call.most_groups if self._may_compress_padded(inputs) else 1
        return call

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

    def _plan_packs(self, call: Call, module: PreTrainedModel, inputs: Batch, is_marked: bool) -> None:
        segments, positions, tokens = inputs.get(SEGMENT_IDS), inputs.get(c.POSITION_IDS), tokens_in(inputs)
        if tokens is None or has_own_mask(inputs):
            return
        if segments is None and may_show_boundaries(inputs) and is_plain(inputs):
            segments = self._inferred_segments(call, inputs, is_marked)
        if segments is None:
            if is_marked:
                raise IsolationError(LOST_BOUNDARIES)
            return
        if segments.shape != tokens.shape[:2] or not is_plain(inputs):
            raise IsolationError(
                "segment_ids no longer describe this call: its tokens were cut or added to after collating, or it "
                "has a cache, as under prompt and prefix tuning. Use dataset.bucket(...) with PaddingCollator for those"
            )
        check_flash_boundaries(module, inputs, call)
        # In one graph the values cannot be looked at, but a mask for whole rows is right for any.
        is_flash = "flash" in attention_implementation(self.config)
        if compiling_one_graph() and is_flash and self.behaviour.finds_examples:
            return
        call.segments, call.has_packs, call.method = segments, True, self.method()
        call.has_images = inputs.get("pixel_values") is not None
        call.whole = compiling_one_graph() or self._needs_whole_mask(inputs)
        if positions is not None:
            call.positions = text_positions(positions).expand(len(tokens), -1)
        if not compiling_one_graph() or positions is None:
            self._read_packs(call, inputs, self._may_share(inputs))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _read_packs(self, call: Call, inputs: Batch, may_share: bool) -> None:
        call.layout, positions = Layout.of(call.on_host(call.segments)), inputs.get(c.POSITION_IDS)
        if positions is None:
            counted = call.layout.positions(self.first_position)
            call.positions = positions = call.on_host.upload(counted, tokens_in(inputs).device)
        if may_share:
            self._plan_tree(call, inputs[c.INPUT_IDS], call.on_host(positions))

    def _inferred_segments(self, call: Call, inputs: Batch, is_marked: bool) -> torch.Tensor | None:
        """None unless another collator has made packs."""
        segments, has_mask = infer_segments(inputs, tokens_in(inputs).shape[:2]), padding_mask(inputs) is not None
        if compiling_one_graph():
            return segments if is_marked or not (has_mask or self.behaviour.finds_examples) else None
        # Even with one example in each row, so that all ranks make the same calls.
        is_for_packs = not has_mask and not self._asks_for_cache(inputs) and not is_marked
        return segments if is_for_packs or (call.on_host(segments) > 1).any() else None

    def _asks_for_cache(self, inputs: Batch) -> bool:
        by_default = self.behaviour.causal and getattr(self.config, "use_cache", False)
        return bool(by_default if inputs.get("use_cache") is None else inputs["use_cache"])

    def _needs_cache(self, inputs: Batch) -> bool:
        """In training, one that is only the config's default is not used."""
        is_training = inputs.get(c.LABELS) is not None or (self.backbone.training and torch.is_grad_enabled())
        return bool(inputs.get("use_cache")) or (self._asks_for_cache(inputs) and not is_training)

    def _may_hold_packs(self, inputs: Batch) -> bool:
        """Whether another rank's call with the same arguments may."""
        if not may_show_boundaries(inputs) or tokens_in(inputs) is None or compiling_one_graph():
            return False
        has_images = has_image_positions(inputs) or inputs.get("pixel_values") is not None
        return is_ordinary(inputs) and not has_images and not self._needs_cache(inputs)

    def _keep_in_step(self, call: Call, tokens: torch.Tensor, method: Method) -> None:
        """For a batch whose values have it run as it came. It makes as many calls as any other would."""
        if (self.has_mixers or method == Method.PADDED) and has_peers():
            call.layout, call.has_fillers, call.method = Layout.of_whole_rows(*tokens.shape[:2]), True, method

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
        return bool(getattr(self.config, "is_causal", True)) and is_only_text(inputs)

    def _may_compress_padded(self, inputs: Batch) -> bool:
        """Whether an ordinary batch may be run as a tree."""
        if not is_ordinary(inputs) or not self._may_share(inputs):
            return False
        if self.options.skips_unused:
            return not inputs.get("use_cache")
        return self.options.sharing in (Sharing.IN_ANY_BATCH, Sharing.ALWAYS) and not self._needs_cache(inputs)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _plan_padded(self, call: Call, inputs: Batch) -> None:
        ids, given, mask = inputs[c.INPUT_IDS], inputs.get(c.POSITION_IDS), padding_mask(inputs)
        real = real_on_host(call, inputs)
        labels = None if inputs.get(c.LABELS) is None else call.on_host(inputs[c.LABELS])
        has_positions = given is not None or self.behaviour.counts_left_padding or real[:, 0].all()
        counted = partial(torch.arange, self.first_position, self.first_position + ids.shape[1])
        if has_positions and self.padding_is_unread(call.on_host(ids), real, labels):
            call.layout = Layout.of(real.long())
            self._plan_tree(call, ids, counted(device="cpu") if given is None else call.on_host(given))
        if call.tree is None:
            self._keep_in_step(call, ids, Method.LAYERS)
        else:
            call.segments = torch.ones_like(ids) if mask is None else mask.long()
            call.positions = (counted(device=ids.device) if given is None else given).expand(ids.shape)

    def _plan_tree(self, call: Call, ids: torch.Tensor, positions_on_host: torch.Tensor) -> None:
        tokens, positions = (each.expand(ids.shape).numpy().ravel() for each in (call.on_host(ids), positions_on_host))
        if self.rope_limit is None or positions.max() < self.rope_limit:  # past it, a prefix depends on what follows
            call.tree = best_tree(call, tokens, positions, self.backbone, self.options, ids.device)
        self.count(call, ids.numel(), None if call.tree is None else len(call.tree))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _plan_groups(self, call: Call, inputs: Batch) -> Call:
        """For a classifier whose backbone takes no tree. Its head still gets a padded row for each example."""
        mask, tensors = padding_mask(inputs), {name for name, value in inputs.items() if torch.is_tensor(value)}
        is_usual = tensors <= {c.INPUT_IDS, c.ATTENTION_MASK, c.TOKEN_TYPE_IDS, c.LABELS, STEP_ITEMS}
        if mask is None or not is_usual or inputs.get("output_attentions"):
            return call
        real, ids = real_on_host(call, inputs), inputs[c.INPUT_IDS]
        method = Method.PADDED if self.behaviour.method == Method.LAYERS else self.behaviour.method
        if real[:, 0].all() and self.padding_is_unread(call.on_host(ids), real, None):
            call.segments, call.layout, call.method = mask.long(), Layout.of(real.long()), method
        else:
            self._keep_in_step(call, ids, method)
        return call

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
