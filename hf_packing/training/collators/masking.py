"""Hiding tokens from a masked language model, as BERT's training did."""

from collections.abc import Sequence
from contextlib import suppress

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
#: In a row of one example: the numbers that decide its masks.
MASK_SEED = "mask_seed"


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

    def __call__(self, examples: Sequence[Arrays], seeds: Sequence[Sequence[int]] = ()) -> None:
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
        seed_of = dict(zip(map(id, examples), seeds, strict=False))
        for example in copies:
            ids = example[c.INPUT_IDS].astype(np.int64)
            # By default torch's own generator, because loader workers seed it and Trainer's checkpoints hold it.
            generator = _generator(seed_of[id(example)]) if seeds else None
            chosen, treatment = torch.rand(2, len(ids), generator=generator).numpy()
            predicted = (chosen < self.probability) & ~np.isin(ids, special)
            predicted[1:] &= example.get(c.LABELS, ids)[1:] == ids[1:]  # `pack` has masked the first label
            example[c.LABELS] = np.where(predicted, ids, c.IGNORE)
            others = torch.randint(self.vocabulary, ids.shape, generator=generator).numpy()
            hidden = np.where(treatment < _MASKED, self.mask_id, others)
            example[c.INPUT_IDS] = np.where(predicted & (treatment < _MASKED + _REPLACED), hidden, ids)

    def _copies(self, example: Arrays) -> bool:
        if c.LABELS not in example:
            return self.was_asked_for
        # Masking leaves a few tokens as they are, so an example with few labels may have been masked already.
        ids, labels = example[c.INPUT_IDS][1:], example[c.LABELS][1:].astype(np.int64)
        is_trained = labels != c.IGNORE
        return bool(2 * is_trained.sum() > len(ids) and (labels == ids)[is_trained].all() and self.mask_id not in ids)


def _generator(seed: Sequence[int]) -> torch.Generator:
    return torch.Generator().manual_seed(int(np.random.SeedSequence(seed).generate_state(1)[0]))


def _copied_share(copies: Sequence[Arrays], examples: Sequence[Arrays]) -> float:
    """Of the batch's tokens, leaving aside each example's first and last, which are often special."""
    copied = sum(np.count_nonzero(example[c.LABELS][1:-1] != c.IGNORE) for example in copies if c.LABELS in example)
    inner = sum(len(example[c.INPUT_IDS][1:-1]) for example in examples)
    return copied / inner if inner else 1.0
