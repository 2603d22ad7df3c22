"""Hiding tokens from a masked language model, as BERT's training did."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar

import numpy as np
import torch
from transformers import PreTrainedConfig

from hf_packing.core import columns as c
from hf_packing.core.errors import SetupError
from hf_packing.core.types import TokenizerLike
from hf_packing.templates.tokenizing.tokenizer import load_tokenizer
from hf_packing.training.batches.loss import Arrays

#: Of the tokens to predict, these shares become the mask token and a random token. The rest stay.
_MASKED, _REPLACED = 0.8, 0.1
_NEARLY_ALL = 0.9


class _Draws:
    """The state of the generator before each example of some batches, found by collating them when first needed."""

    def __init__(self, collate: Callable[[], object]) -> None:
        self._collate: Callable[[], object] | None = collate
        self._states: dict[bytes, list[torch.Tensor]] = {}
        self._is_noting = False

    def before(self, ids: bytes) -> None:
        if self._collate is not None:
            collate, self._collate, self._is_noting = self._collate, None, True
            collate()
            self._is_noting = False
        if self._is_noting:
            self._states.setdefault(ids, []).append(torch.get_rng_state())
        elif self._states.get(ids):
            torch.set_rng_state(self._states[ids].pop(0))


#: Is given each example's ids, and sets the generator for its mask.
_before_drawing: ContextVar[Callable[[bytes], object] | None] = ContextVar("before_drawing", default=None)


def same_masks(collate: Callable[[], object]) -> AbstractContextManager[None]:
    """Each example gets the mask that it has in the batches which ``collate`` makes."""
    return _drawing_after(_Draws(collate).before)


def seeded_masks(seed: Sequence[int]) -> AbstractContextManager[None]:
    """Each example's mask follows from its ids and the seed, whichever batch it is in."""
    return _drawing_after(lambda ids: torch.default_generator.manual_seed(zlib.crc32(repr(seed).encode() + ids)))


@contextmanager
def _drawing_after(before: Callable[[bytes], object]) -> Iterator[None]:
    token = _before_drawing.set(before)
    try:
        yield
    finally:
        _before_drawing.reset(token)


class Masker:
    """Masks examples whose labels are their own tokens, which would teach the model to copy."""

    def __init__(self, config: PreTrainedConfig, tokenizer: "TokenizerLike | None", probability: float) -> None:
        self.probability = probability
        self.vocabulary = config.vocab_size
        self.was_asked_for = tokenizer is not None
        self.source = config.name_or_path
        self.mask_id: int | None = getattr(config, "mask_token_id", None)
        self.special_ids = [token for name, token in vars(config).items() if name.endswith("_token_id")]
        if tokenizer is not None:
            self._learn_from(tokenizer)
            if self.mask_id is None:
                raise SetupError("a masked language model needs a tokenizer that has a mask token")

    def _learn_from(self, source: TokenizerLike) -> None:
        tokenizer = load_tokenizer(getattr(source, "tokenizer", source))
        if len(tokenizer) <= len(tokenizer.all_special_ids):  # what transformers makes of a folder with only a config
            raise SetupError("the tokenizer has no vocabulary")
        self.mask_id, self.special_ids = tokenizer.mask_token_id, list(tokenizer.all_special_ids)
        self.vocabulary = min(self.vocabulary, len(tokenizer))

    def __call__(self, examples: Sequence[Arrays]) -> None:
        """Changes the examples in place. Those that are masked already stay as they are."""
        copies = [example for example in examples if self._copies(example)]
        if copies and self.mask_id is None and self.source and not self.was_asked_for:
            source, self.source = self.source, ""
            with suppress(SetupError):  # none was saved with the model
                self._learn_from(source)
        if self.mask_id is None:
            if copies and _copied_share(copies, examples) > _NEARLY_ALL:
                raise SetupError(
                    "the labels equal the ids, which would teach a masked language model to copy. To have them masked, "
                    "pass a tokenizer that has a mask token: PackedCollator(model, processor=tokenizer)"
                )
            return
        special = [token for token in self.special_ids if isinstance(token, int)]
        for example in copies:
            ids = example[c.INPUT_IDS].astype(np.int64)
            if (before := _before_drawing.get()) is not None:
                before(ids.tobytes())
            # torch's generator, because loader workers seed it and Trainer's checkpoints hold it.
            chosen, treatment = torch.rand(2, len(ids)).numpy()
            predicted = (chosen < self.probability) & ~np.isin(ids, special)
            predicted[1:] &= example.get(c.LABELS, ids)[1:] == ids[1:]  # `pack` has masked the first label
            example[c.LABELS] = np.where(predicted, ids, c.IGNORE)
            hidden = np.where(treatment < _MASKED, self.mask_id, torch.randint(self.vocabulary, ids.shape).numpy())
            example[c.INPUT_IDS] = np.where(predicted & (treatment < _MASKED + _REPLACED), hidden, ids)

    def _copies(self, example: Arrays) -> bool:
        if c.LABELS not in example:
            return self.was_asked_for
        # Masking leaves a few tokens as they are, so an example with few labels may have been masked already.
        ids, labels = example[c.INPUT_IDS][1:], example[c.LABELS][1:].astype(np.int64)
        is_trained = labels != c.IGNORE
        return bool(2 * is_trained.sum() > len(ids) and (labels == ids)[is_trained].all() and self.mask_id not in ids)


def _copied_share(copies: Sequence[Arrays], examples: Sequence[Arrays]) -> float:
    """Of the batch's tokens, leaving aside each example's first and last, which are often special."""
    copied = sum(np.count_nonzero(example[c.LABELS][1:-1] != c.IGNORE) for example in copies if c.LABELS in example)
    inner = sum(len(example[c.INPUT_IDS][1:-1]) for example in examples)
    return copied / inner if inner else 1.0
