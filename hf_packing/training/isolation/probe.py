"""Finding out how a model's examples can be kept apart, by running a few of them both alone and packed."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import product

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from hf_packing.core import columns as c
from hf_packing.core.errors import IsolationError, SetupError
from hf_packing.training.collators.rows import Batch
from hf_packing.training.isolation.behaviour import Behaviour, Method
from hf_packing.training.isolation.install import install, uninstall
from hf_packing.training.isolation.masks import masks_for, positions_in, windows_of
from hf_packing.training.isolation.parts import first_position, text_config_of
from hf_packing.training.isolation.probe_savings import with_savings
from hf_packing.training.isolation.running import (
    cache_off,
    error_of,
    evaluating,
    influence_tolerance,
    outputs_of,
    tolerance_of,
)
from hf_packing.training.isolation.seq2seq import SOURCE_SEGMENTS, TARGET_SEGMENTS, decoder_inputs, decoder_start

#: Two packs of 26 tokens. There are more lengths than calls, so that some examples are padded.
_LENGTHS = ((7, 3, 11, 5), (4, 13, 9))
_DECODER_IDS = "decoder_input_ids"


class CannotRun(SetupError):
    """The model does not run on plain token ids here, so nothing was learned."""


def probe(model: PreTrainedModel, methods: Sequence[Method] = tuple(Method)) -> Behaviour:
    """The first of ``methods`` that gives each example the outputs that it has alone.

    Raises ``IsolationError`` if none does, and ``CannotRun``.
    """
    with evaluating(model), cache_off(model), torch.no_grad(), _without_zero_weights(model):
        trial = _Trial(model)
        for method, from_padding in product(methods, (False, True)):
            behaviour = Behaviour(method, trial.causal, from_padding)
            if trial.suits(behaviour) and trial.passes_prepared(behaviour):
                return with_savings(model, trial.with_unprepared(behaviour), trial.ids)
    raise IsolationError(f"its examples come out differently in a pack ({trial.last_failure})")


@contextmanager
def _without_zero_weights(model: PreTrainedModel) -> Iterator[None]:
    """A new layer often starts at zero, and would leak only once it has been trained."""
    zeros = [weight for weight in model.parameters() if weight.requires_grad and not weight.any()]
    try:
        for weight in zeros:
            weight.data.normal_(std=0.05)
        yield
    finally:
        for weight in zeros:
            weight.data.zero_()


class _Trial:
    """A few random examples, and what the model gives for each alone."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model, self.config = model, text_config_of(model)
        self.paired = bool(model.config.is_encoder_decoder)
        self.takes_labels = c.LABELS in inspect.signature(model.forward).parameters
        self.tolerance = tolerance_of(model)
        self.last_failure = ""
        self.segments = torch.stack([torch.repeat_interleave(torch.tensor(row)) for row in _LENGTHS])
        self.target_segments = self.segments.amax(1, keepdim=True) - self.segments.flip(1)
        self.output_segments = self.target_segments if self.paired else self.segments
        self.ids, self.other_ids, self.target_ids = _random_ids(model.config, self.segments.shape)
        self.examples = [(row, number) for row, lengths in enumerate(_LENGTHS) for number in range(len(lengths))]
        try:
            self.alone = [self._alone(self.ids, *example) for example in self.examples]
        except Exception as error:  # whatever the model's own code raises
            raise CannotRun(f"{type(model).__name__} does not run on token ids alone ({error!r})") from error
        if not all(outputs.ndim and not outputs.isnan().any() for outputs in self.alone):
            raise CannotRun(f"{type(model).__name__} gives no usable outputs")
        counts = [int((self.output_segments[row] == number).sum()) for row, number in self.examples]
        if [len(outputs) for outputs in self.alone] != counts:
            raise IsolationError(f"{type(model).__name__} gives one output for each row, not for each token")
        self.causal = not self.paired and self._is_causal()

    def _alone(self, ids: torch.Tensor, row: int, number: int) -> torch.Tensor:
        batch: Batch = {c.INPUT_IDS: ids[row, self.segments[row] == number][None]}
        if self.paired:  # given labels, the model makes the decoder's inputs in its own way
            name = c.LABELS if self.takes_labels else _DECODER_IDS
            batch[name] = self.target_ids[row, self.target_segments[row] == number][None]
        return outputs_of(self.model, batch)[0]

    def _is_causal(self) -> bool:
        ending_changed = torch.where(positions_in(self.segments) >= 3, self.other_ids, self.ids)
        return error_of(self._alone(ending_changed, 0, 0)[:3], self.alone[0][:3]) <= influence_tolerance(self.tolerance)

    def suits(self, behaviour: Behaviour) -> bool:
        if behaviour.method == Method.LAYERS:
            return not self.paired
        return not behaviour.counts_from_padding  # on rows of their own, examples get the model's own positions

    def passes_prepared(self, behaviour: Behaviour) -> bool:
        install(self.model, behaviour)
        try:
            return self._passes(self._batch(behaviour))
        finally:
            uninstall(self.model)

    def with_unprepared(self, behaviour: Behaviour) -> Behaviour:
        """Adds what is enough for a model that is not prepared."""
        if self.paired:
            return behaviour
        masks = masks_for(self.segments, self.model.dtype, self.causal, windows_of(self.config, self.causal))
        starts = (behaviour.counts_from_padding,) if behaviour.method == Method.LAYERS else (False, True)
        for (name, extra), start in product((("positions", {}), ("mask", {c.ATTENTION_MASK: masks})), starts):
            candidate = replace(behaviour, unprepared=name, counts_from_padding=start)
            if self._passes(self._batch(candidate) | extra):
                return candidate
        return behaviour

    def _batch(self, behaviour: Behaviour) -> Batch:
        if self.paired:
            segments = {SOURCE_SEGMENTS: self.segments, TARGET_SEGMENTS: self.target_segments}
            return {c.INPUT_IDS: self.ids, _DECODER_IDS: self._decoder_ids(), **segments}
        positions = positions_in(self.segments) + first_position(self.config, behaviour.counts_from_padding)
        return {c.INPUT_IDS: self.ids, c.POSITION_IDS: positions, **({"use_cache": False} if self.causal else {})}

    def _decoder_ids(self) -> torch.Tensor:
        ids = self.target_ids.clone()
        for row, number in self.examples if self.takes_labels else ():
            places = self.target_segments[row] == number
            ids[row, places] = torch.from_numpy(decoder_inputs(ids[row, places].numpy(), decoder_start(self.model)))
        return ids

    def _passes(self, batch: Batch) -> bool:
        """Each example gives what it gives alone, and does not notice when its neighbours change."""
        try:
            packed = self._by_example(batch)
            difference = max(map(error_of, packed, self.alone))
            if difference > self.tolerance:
                self.last_failure = f"outputs differ by {difference:.2g}"
                return False
            changed = self._by_example(
                batch | {c.INPUT_IDS: torch.where(self.segments % 2 == 0, self.other_ids, self.ids)}
            )
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # the model does something with its mask or its inputs that this method rules out
            self.last_failure = repr(error)
            return False
        kept = [index for index, (_, number) in enumerate(self.examples) if number % 2]
        influence = max(error_of(changed[index], packed[index]) for index in kept)
        self.last_failure = f"one example changes another by {influence:.2g}"
        return influence <= influence_tolerance(self.tolerance)

    def _by_example(self, batch: Batch) -> list[torch.Tensor]:
        outputs = outputs_of(self.model, batch)
        return [outputs[row, self.output_segments[row] == number] for row, number in self.examples]


def _random_ids(config: PreTrainedConfig, shape: torch.Size) -> torch.Tensor:
    """Three tensors of ordinary tokens. The first two differ at every place."""
    settings = {**config.to_dict(), **config.get_text_config().to_dict()}
    special = [value for name, value in settings.items() if "token" in name or name.endswith("_index")]
    size = min(settings.get("vocab_size") or 100, 100)
    tokens = torch.tensor([token for token in range(min(5, size // 2), size) if token not in special])
    first, third = torch.randint(len(tokens), (2, *shape), generator=torch.Generator().manual_seed(0))
    return tokens[torch.stack([first, (first + 1) % len(tokens), third])]
