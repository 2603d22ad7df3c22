"""Finding out how a model's examples can be kept apart, by running a few of them both alone and packed."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from hf_packing.core import columns as c
from hf_packing.core.errors import IsolationError, SetupError
from hf_packing.training.batches.layout import SEGMENT_IDS, TARGET_SEGMENT_IDS, Batch, Layout
from hf_packing.training.isolation.behaviour import Behaviour, Method, Options, Sharing
from hf_packing.training.isolation.model_parts import first_position, text_config_of
from hf_packing.training.isolation.patching.install import Installation, uninstall
from hf_packing.training.isolation.patching.losses import LOSS_ONLY
from hf_packing.training.isolation.patching.pairs import decoder_inputs, decoder_start
from hf_packing.training.isolation.probing import running
from hf_packing.training.isolation.probing.running import error_of, influence_tolerance, outputs_of, tolerance_of

#: Two packs of 26 tokens. There are more lengths than calls, so that some examples are padded.
_LENGTHS = ((7, 3, 11, 5), (4, 13, 9))
_DECODER_IDS = "decoder_input_ids"


class CannotRun(SetupError):
    """The model does not run on plain token ids here, so nothing was learned."""


def probe(model: PreTrainedModel, methods: Sequence[Method] = tuple(Method)) -> Behaviour:
    """The first of ``methods`` that gives each example the outputs that it has alone.

    Raises ``IsolationError`` if none does, and ``CannotRun``.
    """
    with running.evaluating(model), running.cache_off(model), running.without_zero_weights(model), torch.no_grad():
        trial = _Trial(model)
        # On rows of their own, examples get the model's own positions.
        candidates = [Behaviour(method, trial.causal) for method in methods]
        if Method.LAYERS in methods:
            candidates[:1] = [] if trial.paired else [candidates[0], replace(candidates[0], counts_from_padding=True)]
        for behaviour in candidates:
            with _prepared(model, behaviour):
                passes = trial.passes(behaviour)
            if passes:
                return _with_savings(model, trial.with_unprepared(behaviour), trial.ids)
    raise IsolationError(f"its examples come out differently in a pack ({trial.last_failure})")


@contextmanager
def _prepared(model: PreTrainedModel, behaviour: Behaviour, options: Options | None = None) -> Iterator[None]:
    Installation(model, behaviour, options)
    try:
        yield
    finally:
        uninstall(model)


class _Trial:
    """A few random examples, and what the model gives for each alone."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model, self.paired = model, bool(model.config.is_encoder_decoder)
        self.tolerance, self.last_failure = tolerance_of(model), ""
        self.segments = torch.stack([torch.repeat_interleave(torch.tensor(row)) for row in _LENGTHS]) + 1
        self.target_segments = self.segments.amax(1, keepdim=True) + 1 - self.segments.flip(1)
        self.sources = Layout.of(self.segments)
        self.outputs = Layout.of(self.target_segments) if self.paired else self.sources
        self.ids, self.other_ids, self.target_ids = _random_ids(model.config, self.segments.shape)
        # Given labels, the model makes the decoder's inputs in its own way.
        self.target = c.LABELS if c.LABELS in inspect.signature(model.forward).parameters else _DECODER_IDS
        try:
            self.alone = list(self._each_alone(self.ids))
        except Exception as error:  # whatever the model's own code raises
            raise CannotRun(f"{type(model).__name__} does not run on token ids alone ({error!r})") from error
        if not all(outputs.ndim and not outputs.isnan().any() for outputs in self.alone):
            raise CannotRun(f"{type(model).__name__} gives no usable outputs")
        if [len(outputs) for outputs in self.alone] != self.outputs.lengths.tolist():
            raise IsolationError(f"{type(model).__name__} gives one output for each row, not for each token")
        changed = next(self._each_alone(torch.where(self.sources.positions(0) >= 3, self.other_ids, self.ids)))
        influence = error_of(changed[:3], self.alone[0][:3])
        self.causal = not self.paired and influence <= influence_tolerance(self.tolerance)

    def _each_alone(self, ids: torch.Tensor) -> Iterator[torch.Tensor]:
        for source, target in zip(self.sources.split(ids), self.outputs.split(self.target_ids), strict=True):
            targets = {self.target: target[None]} if self.paired else {}
            yield outputs_of(self.model, {c.INPUT_IDS: source[None], **targets})[0]

    def with_unprepared(self, behaviour: Behaviour) -> Behaviour:
        """Adds whether positions are enough for a model that is not prepared."""
        starts = (behaviour.counts_from_padding,) if behaviour.method == Method.LAYERS else (False, True)
        hopeful = (replace(behaviour, finds_examples=True, counts_from_padding=start) for start in starts)
        return next((each for each in hopeful if not self.paired and self.passes(each)), behaviour)

    def _batch(self, behaviour: Behaviour) -> Batch:
        if not self.paired:
            first = first_position(text_config_of(self.model), behaviour.counts_from_padding)
            return {c.POSITION_IDS: self.sources.positions(first), **({"use_cache": False} if self.causal else {})}
        ids = self.target_ids.clone()
        for target in self.outputs.split(ids) if self.target == c.LABELS else ():
            target[:] = torch.from_numpy(decoder_inputs(target.numpy(), decoder_start(self.model)))
        return {_DECODER_IDS: ids, SEGMENT_IDS: self.segments, TARGET_SEGMENT_IDS: self.target_segments}

    def passes(self, behaviour: Behaviour) -> bool:
        """Each example gives what it gives alone, and does not notice when its neighbours change."""
        batch, is_changed = self._batch(behaviour), self.segments % 2 == 1
        try:
            packed, changed = (
                self.outputs.split(outputs_of(self.model, {c.INPUT_IDS: ids, **batch}))
                for ids in (self.ids, torch.where(is_changed, self.other_ids, self.ids))
            )
            difference = max(map(error_of, packed, self.alone))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # the model does something with its mask or its inputs that this method rules out
            self.last_failure = repr(error)
            return False
        kept = (~is_changed).flatten()[self.sources.starts].nonzero()[:, 0]
        influence = max(error_of(changed[number], packed[number]) for number in kept)
        self.last_failure = f"outputs differ by {difference:.2g}, and one example changes another by {influence:.2g}"
        return difference <= self.tolerance and influence <= influence_tolerance(self.tolerance)


def _random_ids(config: PreTrainedConfig, shape: torch.Size) -> torch.Tensor:
    """Three tensors of ordinary tokens. The first two differ at every place."""
    settings = {**config.to_dict(), **config.get_text_config().to_dict()}
    special = [value for name, value in settings.items() if "token" in name or name.endswith("_index")]
    size = min(settings.get("vocab_size") or 100, 100)
    tokens = torch.tensor([token for token in range(min(5, size // 2), size) if token not in special])
    first, third = torch.randint(len(tokens), (2, *shape), generator=torch.Generator().manual_seed(0))
    return tokens[torch.stack([first, (first + 1) % len(tokens), third])]


def _with_savings(model: PreTrainedModel, behaviour: Behaviour, ids: torch.Tensor) -> Behaviour:
    """Adds what a causal model can be spared. Each is tried on a padded batch, beside the model as it is."""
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
        with _prepared(model, behaviour, Options(Sharing.ALWAYS, skips_unused=True)):
            return error_of(outputs_of(model, batch)[mask == 1], expected[mask == 1]) <= tolerance_of(model)
    except Exception:  # whatever the model's own code makes of a tree
        return False


def _has_same_loss(model: PreTrainedModel, behaviour: Behaviour, batch: Batch) -> bool:
    try:
        expected = model(**batch).loss
        with _prepared(model, behaviour, Options(Sharing.NEVER)):
            outputs = model(**batch, **{LOSS_ONLY: True})
        # A loss is a mean, which hides much, so it is held to a tenth of the tolerance.
        return outputs.logits is None and bool(abs(outputs.loss / expected - 1) <= tolerance_of(model) / 10)
    except Exception:  # it has no such head, or one that needs every position
        return False
