"""``PackedCollator``: packs to a batch in which no example sees another."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel

from hf_packing.compat.trainer import introduce_collators
from hf_packing.core import columns as c
from hf_packing.core.errors import (
    MAX_PACK_TOKENS,
    DataError,
    SetupError,
    check_choice,
    check_names,
    check_optional_int,
)
from hf_packing.core.image_files import ImageFile
from hf_packing.core.ragged import Ints, ranges
from hf_packing.core.schema import INPUT, TARGET, pad_value
from hf_packing.core.types import Processor, TokenizerLike
from hf_packing.templates.tokenizing.tokenizer import takes_images
from hf_packing.training.collators.image_probe import check_with_images
from hf_packing.training.collators.images import ImageInputs, RotaryPositions, take_images
from hf_packing.training.collators.masking import Masker
from hf_packing.training.collators.packs import Pack, class_column, example_values, packs_in, refuse_lost_boundaries
from hf_packing.training.collators.rows import Arrays, Batch, Row, as_declared, padded, padded_width
from hf_packing.training.collators.weights import WEIGHTINGS, settle_weights, weigh_examples_equally
from hf_packing.training.isolation.architecture import architecture_of
from hf_packing.training.isolation.heads import is_classifier
from hf_packing.training.isolation.kernels import flash_arguments
from hf_packing.training.isolation.losses import TOKENS_PER_EXAMPLE
from hf_packing.training.isolation.masks import masks_for
from hf_packing.training.isolation.parts import ModelOrConfig, config_of, unwrap
from hf_packing.training.isolation.seq2seq import SOURCE_SEGMENTS, TARGET_SEGMENTS, decoder_inputs, decoder_start
from hf_packing.training.isolation.tensors import NoLabels, PackedIds
from hf_packing.training.logprobs import IS_REAL
from hf_packing.training.prepare import enable_packed_pairs, prepare_model
from hf_packing.training.trainers.hooks import PackedHooks, refuse_data_parallel


class PackedCollator:
    """Turns packed rows, or the unpacked rows of one pack, into a batch for ``model(**batch)``.

    It calls ``prepare`` on the model. A model whose examples cannot be kept apart is refused with an
    ``IsolationError``.

    Args:
        model: A transformers model. A config is enough for most models that have only attention, but is slower.
        processor: For rows with images, the model's processor. For a masked language model, the tokenizer; by
            default, the one saved with the model.
        pad_to_length, pad_to_multiple_of: Pad each row, so that ``torch.compile`` sees few shapes.
        keep_columns: Further per-token columns to put in the batch, padded with zeros.
        example_columns: Columns to put in the batch with one value for each example, in order. Take them out again
            before you call the model. A classifier's ``label`` becomes ``labels`` by itself.
        weighting: ``"token"`` gives each trained token the same weight in the loss, and ``"example"`` each example.
        mlm_probability: The share of tokens that a masked language model is to predict.
    """

    # Defaults for older pickles.
    _masker: Masker | None = None
    _images: ImageInputs | None = None
    _rotary: RotaryPositions | None = None
    example_columns: Sequence[str] = ()
    weighting = "token"

    def __init__(
        self,
        model: ModelOrConfig,
        processor: "TokenizerLike | None" = None,
        *,
        pad_to_length: int | None = None,
        pad_to_multiple_of: int | None = None,
        keep_columns: Sequence[str] = (),
        example_columns: Sequence[str] = (),
        weighting: str = "token",
        mlm_probability: float = 0.15,
    ) -> None:
        check_choice("weighting", weighting, WEIGHTINGS)
        self.weighting = weighting
        self.example_columns = check_names("example_columns", example_columns)
        self.pad_to_length = check_optional_int("pad_to_length", pad_to_length, MAX_PACK_TOKENS)
        self.pad_to_multiple_of = check_optional_int("pad_to_multiple_of", pad_to_multiple_of, MAX_PACK_TOKENS)
        self.keep_columns = [keep_columns] if isinstance(keep_columns, str) else list(keep_columns)
        if not isinstance(mlm_probability, int | float) or not 0 < mlm_probability <= 1:
            raise SetupError(f"mlm_probability must be above 0 and at most 1, got {mlm_probability!r}")
        self._config = config_of(model)
        self._is_models_own_config = self._config is not model
        if is_classifier(model):
            if isinstance(unwrap(model), PreTrainedModel):
                prepare_model(model).options.skip_padding = True
        elif self._config.is_encoder_decoder:
            enable_packed_pairs(model)
            self._decoder_start = decoder_start(unwrap(model))
        elif isinstance(unwrap(model), PreTrainedModel):
            prepare_model(model)
        self._architecture = architecture_of(model)
        if self._architecture.is_masked_lm:
            self._masker = Masker(self._config.get_text_config(), processor, mlm_probability)
        if isinstance(model, torch.nn.DataParallel):
            refuse_data_parallel(self._architecture)
        introduce_collators()
        if takes_images(processor):
            self._take_images(model, processor)

    def _take_images(self, model: ModelOrConfig, processor: Processor) -> None:
        inner = unwrap(model)
        if not isinstance(inner, PreTrainedModel) or not self._architecture.shifts_labels:
            raise SetupError("images need the model itself, not its config, and a head that predicts the next token")
        self._images, self._rotary = ImageInputs(processor), RotaryPositions.of(inner)
        check_with_images(inner, processor, self)

    @property
    def _pad_id(self) -> int:
        """Read late, since a classifier finds an example's end by it, and users often set it after an error."""
        return getattr(self._config.get_text_config(), "pad_token_id", None) or 0

    def _hooks(self) -> PackedHooks:
        return PackedHooks(self._architecture, [*self.keep_columns, *self.example_columns])

    def __call__(self, rows: Sequence[Row]) -> Batch:
        rows = as_declared(rows)
        per_example = {name: example_values(rows, name) for name in self.example_columns}
        batch = self._one_row_each(rows) if self._architecture.isolation == "rows" else self._packs(rows)
        if self._architecture.needs_preparing or c.LOSS_WEIGHTS in batch or "pixel_values" in batch:
            batch[c.INPUT_IDS] = batch[c.INPUT_IDS].as_subclass(PackedIds)
        return batch | {name: values for name, values in per_example.items() if name not in batch}

    def _packs_in(self, rows: Sequence[Row]) -> list[Pack]:
        architecture = self._architecture
        extra = [c.TOKEN_TYPE_IDS, *self.keep_columns] if architecture.takes_token_types else self.keep_columns
        packs = packs_in(rows, extra, TARGET if architecture.encoder_decoder else INPUT)
        refuse_lost_boundaries(rows)
        missing = [name for name in self.keep_columns if name not in packs[0][0]]
        if missing:
            raise DataError(f"keep_columns names {missing}, which the rows lack")
        return packs

    def _one_row_each(self, rows: Sequence[Row]) -> Batch:
        """For a classifier. A prepared model skips the padding."""
        if any(row.get(c.LOSS_WEIGHTS) is not None for row in rows):
            raise DataError("loss_weights are for tokens, and a classifier has one loss for each example: remove them")
        packs = self._packs_in([{**row, c.LABELS: None} for row in rows])
        singles = [[example] for pack in packs for example in pack]
        take_images([single[0] for single in singles], None)
        width = self._width(singles, c.INPUT_IDS)
        names = [name for name in singles[0][0] if name != c.LABELS]
        batch = {name: self._join(singles, name, width, pad_value(name, self._pad_id)) for name in names}
        batch[c.ATTENTION_MASK] = (_segments([_lengths(single, c.INPUT_IDS) for single in singles], width) + 1).long()
        label = class_column(rows)
        if label is not None:
            labels = example_values(rows, label)
            batch[c.LABELS] = labels if labels.is_floating_point() else labels.long()
        return batch

    def _packs(self, rows: Sequence[Row]) -> Batch:
        packs = self._packs_in(rows)
        batch = self._pairs(packs) if self._architecture.encoder_decoder else self._sequences(packs)
        if c.LABELS in batch and (batch[c.LABELS] == c.IGNORE).all():
            batch[c.LABELS] = batch[c.LABELS].as_subclass(NoLabels)
        return batch

    def _weigh(self, examples: Pack) -> float | None:
        """The trained tokens for each example, if examples weigh the same."""
        settle_weights(examples, always=c.LOSS_WEIGHTS in self.keep_columns)
        return weigh_examples_equally(examples) if self.weighting == "example" else None

    def _sequences(self, packs: list[Pack]) -> Batch:
        architecture, examples = self._architecture, [example for pack in packs for example in pack]
        files = take_images(examples, self._images)
        if architecture.shifts_labels:
            for example in examples:
                labels = example.get(c.LABELS, example[c.INPUT_IDS])
                example[c.LABELS] = np.append(c.IGNORE, labels[1:].astype(np.int64))
        if self._masker is not None:
            self._masker(examples)
        tokens_per_example = self._weigh(examples)
        if architecture.isolation == "flash" and self.pad_to_length is None:
            packs = [examples]

        width, last_length = self._width(packs, c.INPUT_IDS), len(examples[-1][c.INPUT_IDS])
        pixels = self._images.inputs(examples, files) if self._images else {}
        blank_image = len(examples[-1][c.INPUT_IDS]) - last_length
        width += padded_width(blank_image, None, self.pad_to_multiple_of)
        batch = {name: self._join(packs, name, width, pad_value(name, self._pad_id)) for name in packs[0][0]}
        lengths = [_with_padding(_lengths(pack, c.INPUT_IDS), width) for pack in packs]
        batch[c.POSITION_IDS] = padded([ranges(architecture.position_start, row) for row in lengths], width, 0)
        if architecture.shifts_labels and any(map(_looks_like_padding, examples)):
            batch[IS_REAL] = _segments([_lengths(pack, c.INPUT_IDS) for pack in packs], width) >= 0
        if pixels:  # the prepared model gives a kernel its boundaries, which the vision tower must not get
            return _with_scale(self._with_images(batch, packs, files, pixels), tokens_per_example)
        if architecture.isolation == "flash":
            batch = {name: values.view(1, -1) for name, values in batch.items()}
            batch |= flash_arguments(np.concatenate(lengths))
        elif architecture.isolation == "mask":
            segments = _segments(lengths, width)
            batch[c.ATTENTION_MASK] = masks_for(segments, architecture.dtype, architecture.causal, architecture.windows)
        if architecture.causal and not self._cache_is_off():
            batch["use_cache"] = False
        return _with_scale(batch, tokens_per_example)

    def _with_images(self, batch: Batch, packs: list[Pack], files: list[list[ImageFile]], pixels: Batch) -> Batch:
        if self._rotary is not None:
            counts = [len(own) for own in files] if any(files) else [0] * (len(files) - 1) + [1]
            by_example = iter(self._rotary([example for pack in packs for example in pack], counts, pixels))
            positions = batch[c.POSITION_IDS].repeat(4, 1, 1)
            for row, pack in enumerate(packs):
                rotary = np.concatenate([next(by_example) for _ in pack], axis=1)
                positions[1:, row, : rotary.shape[1]] = torch.from_numpy(rotary)
            batch[c.POSITION_IDS] = positions
        return batch | pixels | ({} if self._cache_is_off() else {"use_cache": False})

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
        take_images([example for pack in packs for example in pack], None)
        for example in (example for pack in packs for example in pack):
            target = np.where(example[c.LABELS] == c.IGNORE, self._pad_id, example[c.LABELS])
            example["decoder_input_ids"] = decoder_inputs(target, self._decoder_start)
        tokens_per_example = self._weigh([example for pack in packs for example in pack])
        width, target_width = self._width(packs, c.INPUT_IDS), self._width(packs, c.LABELS)
        batch = {
            c.INPUT_IDS: self._join(packs, c.INPUT_IDS, width, self._pad_id),
            c.LABELS: self._join(packs, c.LABELS, target_width, c.IGNORE),
            "decoder_input_ids": self._join(packs, "decoder_input_ids", target_width, self._pad_id),
            SOURCE_SEGMENTS: _segments([_lengths(pack, c.INPUT_IDS) for pack in packs], width),
            TARGET_SEGMENTS: _segments([_lengths(pack, c.LABELS) for pack in packs], target_width),
        }
        if tokens_per_example is not None:
            batch[c.LOSS_WEIGHTS] = self._join(packs, c.LOSS_WEIGHTS, target_width, 0)
        return _with_scale(batch, tokens_per_example)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_shift" in state:  # pickled by version 1, which kept the model's own function
            starts_with_last_token = state["_shift"] is not None and state["_shift"].__code__.co_argcount == 2
            self._decoder_start = None if starts_with_last_token else self._config.decoder_start_token_id


def _with_scale(batch: Batch, tokens_per_example: float | None) -> Batch:
    if tokens_per_example is None:
        return batch
    return {**batch, TOKENS_PER_EXAMPLE: torch.full((len(batch[c.INPUT_IDS]),), tokens_per_example)}


def _looks_like_padding(example: Arrays) -> bool:
    return bool((example[c.LABELS] == c.IGNORE).all() and (example[c.INPUT_IDS] == example[c.INPUT_IDS][0]).all())


def _lengths(pack: Pack, name: str) -> Ints:
    return np.array([len(example[name]) for example in pack], np.int64)


def _with_padding(lengths: Ints, width: int) -> Ints:
    """Padding counts as examples, none longer than a real one, so that its positions exist in the model."""
    whole, rest = divmod(width - int(lengths.sum()), int(lengths.max()))
    padding = np.append(np.full(whole, lengths.max()), rest)
    return np.append(lengths, padding[padding > 0])


def _segments(lengths: list[Ints], width: int) -> torch.Tensor:
    return padded([np.repeat(np.arange(len(row)), row) for row in lengths], width, -1)
