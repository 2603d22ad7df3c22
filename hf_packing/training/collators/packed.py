"""``PackedCollator``: packs to a batch in which no example sees another."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel

from hf_packing.compat.trainer import introduce_collators
from hf_packing.core import columns as c
from hf_packing.core.errors import MAX_PACK_TOKENS, DataError, IsolationError, SetupError, check_optional_int
from hf_packing.core.ragged import Ints, ranges
from hf_packing.core.schema import INPUT, TARGET, pad_value
from hf_packing.core.types import TokenizerLike
from hf_packing.training.collators.masking import Masker
from hf_packing.training.collators.packs import Pack, packs_in, refuse_lost_boundaries
from hf_packing.training.collators.rows import Batch, Row, as_declared, padded, padded_width
from hf_packing.training.isolation.architecture import architecture_of, refuse_virtual_tokens
from hf_packing.training.isolation.kernels import flash_arguments
from hf_packing.training.isolation.masks import masks_for
from hf_packing.training.isolation.parts import ModelOrConfig, config_of, unwrap
from hf_packing.training.isolation.seq2seq import SOURCE_SEGMENTS, TARGET_SEGMENTS, decoder_inputs, decoder_start
from hf_packing.training.isolation.tensors import NoLabels, PackedIds
from hf_packing.training.prepare import enable_packed_pairs, prepare


class PackedCollator:
    """Turns packed rows, or the unpacked rows of one pack, into a batch for ``model(**batch)``.

    It calls ``prepare`` on the model. A model whose examples cannot be kept apart is refused with an
    ``IsolationError``.

    Args:
        model: A transformers model. A config is enough for most models that have only attention, but is slower.
        processor: The tokenizer, for a masked language model. By default, the one saved with the model.
        pad_to_length, pad_to_multiple_of: Pad each row, so that ``torch.compile`` sees few shapes.
        keep_columns: Further per-token columns to put in the batch, padded with zeros.
        mlm_probability: The share of tokens that a masked language model is to predict.
    """

    _masker: Masker | None = None

    def __init__(
        self,
        model: ModelOrConfig,
        processor: "TokenizerLike | None" = None,
        *,
        pad_to_length: int | None = None,
        pad_to_multiple_of: int | None = None,
        keep_columns: Sequence[str] = (),
        mlm_probability: float = 0.15,
    ) -> None:
        self.pad_to_length = check_optional_int("pad_to_length", pad_to_length, MAX_PACK_TOKENS)
        self.pad_to_multiple_of = check_optional_int("pad_to_multiple_of", pad_to_multiple_of, MAX_PACK_TOKENS)
        self.keep_columns = [keep_columns] if isinstance(keep_columns, str) else list(keep_columns)
        if not isinstance(mlm_probability, int | float) or not 0 < mlm_probability <= 1:
            raise SetupError(f"mlm_probability must be above 0 and at most 1, got {mlm_probability!r}")
        self._config = config_of(model)
        self._is_models_own_config = self._config is not model
        self._pad_id = getattr(self._config.get_text_config(), "pad_token_id", None) or 0
        if self._config.is_encoder_decoder:
            enable_packed_pairs(model)
            self._decoder_start = decoder_start(unwrap(model))
        elif isinstance(unwrap(model), PreTrainedModel):
            prepare(model)
        self._architecture = architecture_of(model)
        if self._architecture.is_masked_lm:
            self._masker = Masker(self._config.get_text_config(), processor, mlm_probability)
        if isinstance(model, torch.nn.DataParallel):
            self._refuse_data_parallel()
        introduce_collators()

    def columns_needed(self) -> list[str]:
        """Those that ``Trainer`` is told to keep."""
        return [c.SEQ_LENGTHS, c.TARGET_SEQ_LENGTHS, c.POSITION_IDS, *c.LOSS_MASKS, *self.keep_columns]

    def check_trainer(self, trainer: Any) -> None:
        """Raises ``IsolationError`` if the trainer would cut packs along their length, or their boundaries by row."""
        refuse_virtual_tokens(trainer.model)
        parallelism = getattr(trainer.accelerator, "parallelism_config", None)
        if parallelism is not None and (parallelism.cp_enabled or parallelism.sp_enabled):
            raise IsolationError(
                "context parallelism cuts a pack across its examples and drops what keeps them apart; "
                "use data parallelism or FSDP"
            )
        if trainer.args.n_gpu > 1:
            self._refuse_data_parallel()

    def _refuse_data_parallel(self) -> None:
        if self._architecture.isolation == "flash":
            raise IsolationError(
                "DataParallel cuts up the boundaries that FlashAttention is given; use DDP (torchrun), or sdpa"
            )

    def __call__(self, rows: Sequence[Row]) -> Batch:
        architecture = self._architecture
        extra = [c.TOKEN_TYPE_IDS, *self.keep_columns] if architecture.takes_token_types else self.keep_columns
        rows = as_declared(rows)
        packs = packs_in(rows, extra, TARGET if architecture.encoder_decoder else INPUT)
        refuse_lost_boundaries(rows)
        missing = [name for name in self.keep_columns if name not in packs[0][0]]
        if missing:
            raise DataError(f"keep_columns names {missing}, which the rows lack")
        batch = self._pairs(packs) if architecture.encoder_decoder else self._sequences(packs)
        if architecture.needs_preparing:
            batch[c.INPUT_IDS] = batch[c.INPUT_IDS].as_subclass(PackedIds)
        if c.LABELS in batch and (batch[c.LABELS] == c.IGNORE).all():
            batch[c.LABELS] = batch[c.LABELS].as_subclass(NoLabels)
        return batch

    def _sequences(self, packs: list[Pack]) -> Batch:
        architecture, examples = self._architecture, [example for pack in packs for example in pack]
        if architecture.shifts_labels:
            for example in examples:
                labels = example.get(c.LABELS, example[c.INPUT_IDS])
                example[c.LABELS] = np.append(c.IGNORE, labels[1:].astype(np.int64))
        if self._masker is not None:
            self._masker(examples)
        if architecture.isolation == "flash" and self.pad_to_length is None:
            packs = [examples]

        width = self._width(packs, c.INPUT_IDS)
        batch = {name: self._join(packs, name, width, pad_value(name, self._pad_id)) for name in packs[0][0]}
        lengths = [_with_padding(_lengths(pack, c.INPUT_IDS), width) for pack in packs]
        batch[c.POSITION_IDS] = padded([ranges(architecture.position_start, row) for row in lengths], width, 0)
        if architecture.isolation == "flash":
            batch = {name: values.view(1, -1) for name, values in batch.items()}
            batch |= flash_arguments(np.concatenate(lengths))
        elif architecture.isolation == "mask":
            segments = _segments(lengths, width)
            batch[c.ATTENTION_MASK] = masks_for(segments, architecture.dtype, architecture.causal, architecture.windows)
        if architecture.causal and not self._cache_is_off():
            batch["use_cache"] = False
        return batch

    def _cache_is_off(self) -> bool:
        """Trainer switches it off in the config. A batch of tensors alone can then be dispatched to other ranks."""
        configs = (self._config, self._config.get_text_config())
        return self._is_models_own_config and all(getattr(config, "use_cache", None) is False for config in configs)

    def _width(self, packs: list[Pack], name: str) -> int:
        longest = max(int(_lengths(pack, name).sum()) for pack in packs)
        return padded_width(longest, self.pad_to_length, self.pad_to_multiple_of)

    @staticmethod
    def _join(packs: list[Pack], name: str, width: int, fill: int) -> torch.Tensor:
        return padded([np.concatenate([example[name] for example in pack]) for pack in packs], width, fill)

    def _pairs(self, packs: list[Pack]) -> Batch:
        for example in (example for pack in packs for example in pack):
            target = np.where(example[c.LABELS] == c.IGNORE, self._pad_id, example[c.LABELS])
            example["decoder_input_ids"] = decoder_inputs(target, self._decoder_start)
        width, target_width = self._width(packs, c.INPUT_IDS), self._width(packs, c.LABELS)
        return {
            c.INPUT_IDS: self._join(packs, c.INPUT_IDS, width, self._pad_id),
            c.LABELS: self._join(packs, c.LABELS, target_width, c.IGNORE),
            "decoder_input_ids": self._join(packs, "decoder_input_ids", target_width, self._pad_id),
            SOURCE_SEGMENTS: _segments([_lengths(pack, c.INPUT_IDS) for pack in packs], width),
            TARGET_SEGMENTS: _segments([_lengths(pack, c.LABELS) for pack in packs], target_width),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_shift" in state:  # pickled by version 1, which kept the model's own function
            starts_with_last_token = state["_shift"] is not None and state["_shift"].__code__.co_argcount == 2
            self._decoder_start = None if starts_with_last_token else self._config.decoder_start_token_id


def _lengths(pack: Pack, name: str) -> Ints:
    return np.array([len(example[name]) for example in pack], np.int64)


def _with_padding(lengths: Ints, width: int) -> Ints:
    """Padding counts as examples, none longer than a real one, so that its positions exist in the model."""
    whole, rest = divmod(width - int(lengths.sum()), int(lengths.max()))
    padding = np.append(np.full(whole, lengths.max()), rest)
    return np.append(lengths, padding[padding > 0])


def _segments(lengths: list[Ints], width: int) -> torch.Tensor:
    return padded([np.repeat(np.arange(len(row)), row) for row in lengths], width, -1)
