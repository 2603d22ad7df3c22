"""What a prepared decoder or encoder does with a call: tell packs from ordinary batches, and keep examples apart."""

from typing import Any

import torch
from transformers import AttentionMaskInterface, PreTrainedModel

from hf_packing.compat.torch import compiling_one_graph, is_replica
from hf_packing.compat.transformers import attention_implementation, checkpoints_reentrantly
from hf_packing.core import columns as c
from hf_packing.core.errors import IsolationError
from hf_packing.core.ragged import Ints
from hf_packing.planning.like_lengths import like_lengths
from hf_packing.training.collators.rows import Batch
from hf_packing.training.isolation.attention import PackedCall, declined, is_declined, running, running_call
from hf_packing.training.isolation.behaviour import Behaviour, Method, Options
from hf_packing.training.isolation.forwards import Forward
from hf_packing.training.isolation.heads import is_classifier
from hf_packing.training.isolation.kernels import FLASH_ARGUMENTS
from hf_packing.training.isolation.layout import CALLS, Layout, PaddedGroups, has_restarts, segments_of
from hf_packing.training.isolation.mixers import CALL, mixers_in
from hf_packing.training.isolation.parts import first_position
from hf_packing.training.isolation.repad import call_in_groups, join_outputs
from hf_packing.training.isolation.sharing import is_padding_only, takes_a_tree, tree_for
from hf_packing.training.isolation.tensors import PackedIds, plain
from hf_packing.training.isolation.tree import PrefixTree

_TOKENS = (c.INPUT_IDS, "inputs_embeds")
_CACHES = ("cache", "past_key_values", "cache_params")
ITEMS = "num_items_in_batch"


class PackedCalls:
    """In front of the model, its backbone, and any model between them. Trainers call each of these directly."""

    def __init__(self, behaviour: Behaviour, options: Options, path: list[PreTrainedModel], depth: int) -> None:
        self.behaviour = behaviour
        self.options = options
        self.backbone = path[-1]
        self.config = path[-1].config
        self.has_mixers = behaviour.method == Method.LAYERS and any(mixers_in(path[-1]))
        self.is_backbone = depth == len(path) - 1
        module = path[depth]
        has_head = module.get_output_embeddings() is not None or (depth == 0 and module.base_model is not module)
        self.is_classifier = is_classifier(path[0])
        self.is_head = has_head and not self.is_backbone

    def wants(self, inputs: Batch) -> bool:
        if running_call() is not None:
            return True
        return inputs.get(c.POSITION_IDS) is not None or self._may_be_compressed(inputs)

    def __call__(self, module: PreTrainedModel, forward: Forward, inputs: Batch) -> Any:
        call = self._outer_call() or self._call_on_packs(module, inputs) or self._call_on_padded(inputs)
        if call is None:
            with declined():
                return forward(**inputs)
        if isinstance(inputs.get(c.INPUT_IDS), PackedIds):
            inputs[c.INPUT_IDS] = plain(inputs[c.INPUT_IDS])
        if torch.is_tensor(inputs.get(ITEMS)):  # a step with no trained token would divide zero by zero
            inputs[ITEMS] = plain(torch.where(inputs[ITEMS] > 0, inputs[ITEMS], 1))
        if self.behaviour.causal:
            inputs["use_cache"] = False
        if call.tree is not None and not call.is_compressed and not self.is_head:
            return self._run_on_tree(forward, inputs, call, call.tree)
        # A head keeps its mask, by which a router's loss leaves the padding out.
        if call.tree is None and not self.is_head and getattr(inputs.get(c.ATTENTION_MASK), "ndim", None) == 2:
            inputs[c.ATTENTION_MASK] = None
        if self.is_backbone and self._method() != Method.LAYERS:
            with running(None):
                return self._run_on_rows(module, forward, inputs, call.layout)
        return self._run(forward, inputs, call)

    def _run(self, forward: Forward, inputs: Batch, call: PackedCall) -> Any:
        if self.is_backbone and inputs.get(c.POSITION_IDS) is None:  # the model's head did not pass them on
            inputs[c.POSITION_IDS] = call.positions
        if self.is_backbone and self.has_mixers:
            inputs = {**_without(inputs, *FLASH_ARGUMENTS, "seq_idx"), CALL: call}
        with running(call):
            return forward(**inputs)

    def _run_on_tree(self, forward: Forward, inputs: Batch, call: PackedCall, tree: PrefixTree) -> Any:
        as_tuple = inputs.get("return_dict") is False
        nodes = {name: tree.compress(inputs[name]) for name in _TOKENS if inputs.get(name) is not None}
        nodes[c.POSITION_IDS] = tree.compress(call.positions)
        # Given a mask, transformers does not take the jumps in these positions for the starts of examples.
        nodes[c.ATTENTION_MASK] = torch.ones_like(nodes[c.POSITION_IDS])
        call.is_compressed = True
        try:
            outputs = self._run(forward, _without(inputs, *FLASH_ARGUMENTS, "return_dict") | nodes, call)
        finally:
            call.is_compressed = False
        outputs = join_outputs([outputs], tree)
        return outputs.to_tuple() if as_tuple else outputs

    def _outer_call(self) -> PackedCall | None:
        call = running_call()
        return call if call is not None and call.config is self.config else None

    def _method(self) -> Method:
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
        positions = positions.expand(len(tokens), -1)
        if compiling_one_graph():  # the values cannot be looked at, but a mask for whole rows is right for any
            is_flash = "flash" in attention_implementation(self.config)
            is_right_as_it_is = (is_flash or self.behaviour.unprepared == "positions") and not isinstance(
                tokens, PackedIds
            )
            if mask is not None or is_right_as_it_is:
                return None
            return PackedCall(self.config, positions, segments_of(positions), whole=True)
        real = None if mask is None else mask != 0
        if not isinstance(tokens, PackedIds) and not self._is_packed(positions, real, inputs):
            return None
        call = PackedCall(self.config, positions, segments_of(positions, real), self._needs_whole_mask(inputs))
        if self._may_share(inputs):
            call.tree = tree_for(call, tokens, self.backbone, self.options, is_padded=False, always=False)
        return call

    def _needs_whole_mask(self, inputs: Batch) -> bool:
        implementation = attention_implementation(self.config)
        by_example = implementation in ("sdpa", "eager") and not inputs.get("output_attentions")
        return self._method() == Method.LAYERS and not by_example and "flash" not in implementation

    def _may_share(self, inputs: Batch) -> bool:
        is_asked_for = self.options.share_prefixes or self.options.skip_padding
        if not self.behaviour.shares_prefixes or (self.options.share_prefixes is False and not is_asked_for):
            return False
        # A tree's length changes with each batch, and those who compile have often padded to avoid that.
        if torch.compiler.is_compiling() and (not is_asked_for or compiling_one_graph()):
            return False
        return self._method() == Method.LAYERS and getattr(self.config, "is_causal", True) and takes_a_tree(inputs)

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
    def _tree_of_padded(self, inputs: Batch) -> PackedCall | None:
        ids, mask, positions = (inputs.get(name) for name in (c.INPUT_IDS, c.ATTENTION_MASK, c.POSITION_IDS))
        real = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask != 0
        if not self._padding_is_unread(ids, real, inputs.get(c.LABELS)):
            return None
        if positions is None:
            if not self.behaviour.counts_left_padding and not real[:, 0].all():
                return None
            first = first_position(self.config, self.behaviour.counts_from_padding)
            positions = first + torch.arange(real.shape[1], device=real.device)
        call = PackedCall(self.config, positions.expand(real.shape), real.long() - 1, self._needs_whole_mask(inputs))
        call.tree = tree_for(call, ids, self.backbone, self.options, is_padded=True, always=self.has_mixers)
        return None if call.tree is None else call

    def _padding_is_unread(self, ids: torch.Tensor, real: torch.Tensor, labels: torch.Tensor | None) -> bool:
        if self.is_classifier:  # its head takes the last token that is not the config's padding token
            pad_id = getattr(self.config, "pad_token_id", None)
            return bool(real.all() or (pad_id is not None and (ids[~real] == pad_id).all())) and is_padding_only(
                real, None
            )
        # A loss that is not shown here often predicts a row's first token from the padding on its left.
        if labels is None and not real[:, 0].all() and self.options.share_prefixes is not True:
            return False
        return is_padding_only(real, labels)

    def _call_on_padded(self, inputs: Batch) -> PackedCall | None:
        """None if the batch is run as it is."""
        return self._tree_of_padded(inputs) if self._may_be_compressed(inputs) else None

    def _is_packed(self, positions: torch.Tensor, real: torch.Tensor | None, inputs: Batch) -> bool:
        use_cache = inputs.get("use_cache")
        if use_cache is None:
            use_cache = self.behaviour.causal and getattr(self.config, "use_cache", False)
        if real is None and not use_cache:
            return True  # even with one example in each row, so that all ranks make the same calls
        return has_restarts(positions, real)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _run_on_rows(self, backbone: PreTrainedModel, forward: Forward, inputs: Batch, layout: Layout) -> Any:
        groups = PaddedGroups(layout, groups_for(backbone, layout, self._method()))
        as_tuple = inputs.get("return_dict") is False
        inputs = _without(inputs, c.POSITION_IDS, c.ATTENTION_MASK, *FLASH_ARGUMENTS, "seq_idx", "return_dict")
        with_mask = self._method() == Method.PADDED and not self.behaviour.causal
        outputs = call_in_groups(forward, inputs, groups, with_mask)
        return outputs.to_tuple() if as_tuple else outputs


class PlainIds:
    """In front of the token embeddings."""

    def wants(self, inputs: Batch) -> bool:
        return any(isinstance(value, PackedIds) for value in inputs.values())

    def __call__(self, module: torch.nn.Module, forward: Forward, inputs: Batch) -> Any:
        return forward(**{name: plain(ids) if isinstance(ids, PackedIds) else ids for name, ids in inputs.items()})


_MASK_BUILDERS = AttentionMaskInterface()


def groups_for(model: PreTrainedModel, layout: Layout, method: Method) -> list[Ints]:
    """The examples of each call of a whole backbone."""
    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    has_peers = distributed and torch.distributed.get_world_size() > 1
    if method == Method.UNPADDED:
        if has_peers and torch.is_grad_enabled():
            raise IsolationError(
                f"padding changes the outputs of this {model.config.model_type} model, so it runs once for each length "
                "of example, and ranks would fall out of step. Use dataset.bucket(...) with PaddingCollator instead"
            )
        return like_lengths(layout.lengths)
    # DDP allows one reentrant backward pass through each layer.
    return layout.groups(1 if has_peers and checkpoints_reentrantly(model) else CALLS)


def _is_plain(inputs: Batch) -> bool:
    """Whether a call has no cache, and no mask or positions of a model's own kind."""
    given = [inputs[name] for name in (c.ATTENTION_MASK, c.POSITION_IDS) if inputs.get(name) is not None]
    return all(getattr(value, "ndim", None) == 2 for value in given) and all(inputs.get(n) is None for n in _CACHES)


def _without(inputs: Batch, *names: str) -> Batch:
    return {name: value for name, value in inputs.items() if name not in names}


def _check_flash_boundaries(module: PreTrainedModel, inputs: Batch, tokens: torch.Tensor) -> None:
    edges = inputs.get(FLASH_ARGUMENTS[0])
    if edges is None or torch.compiler.is_compiling():
        return
    if is_replica(module) or not len(edges) or int(edges[0]) != 0 or int(edges[-1]) != tokens.shape[:2].numel():
        raise IsolationError(
            "cu_seq_lens_q no longer fits the batch. DataParallel, context parallelism and accelerate's dispatcher "
            "cut it up, so with FlashAttention use DDP or FSDP, and dispatch_batches=False"
        )
