"""``PackedCollator``: packs to a batch in which no example sees another."""

import inspect
import weakref
from collections.abc import Sequence

import numpy as np
import torch
from transformers import PreTrainedModel

from hf_packing.compat.transformers import attention_implementation, passes_on_attention_arguments
from hf_packing.core import columns as c
from hf_packing.core.errors import (
    MAX_PACK_TOKENS,
    DataError,
    IsolationError,
    SetupError,
    check_choice,
    check_names,
    check_optional_int,
)
from hf_packing.core.image_files import ImageFile
from hf_packing.core.ragged import Ints, ranges
from hf_packing.core.schema import INPUT, TARGET, pad_value
from hf_packing.core.types import TokenizerLike
from hf_packing.templates.tokenizing.tokenizer import takes_images
from hf_packing.training.batches.layout import SEGMENT_IDS, TARGET_SEGMENT_IDS, Batch, Row, flash_arguments
from hf_packing.training.batches.loss import LOSS_ITEMS, settle_weights, weigh_examples_equally, weight_entries
from hf_packing.training.batches.marks import NoLabels, marked
from hf_packing.training.collators.images import ImageInputs, RotaryPositions, check_with_images, take_images
from hf_packing.training.collators.masking import Masker
from hf_packing.training.collators.rows import (
    COLUMNS_READ,
    Pack,
    as_declared,
    class_column,
    example_values,
    packs_in,
    padded,
    padded_width,
    refuse_lost_boundaries,
)
from hf_packing.training.isolation import model_parts as parts
from hf_packing.training.isolation.behaviour import Method
from hf_packing.training.isolation.patching.mixers import mixers_in
from hf_packing.training.isolation.patching.pairs import decoder_inputs, decoder_start
from hf_packing.training.isolation.prepare import checked_behaviour, prepare_model, without_weights

CUTS_FLASH_BOUNDARIES = "DataParallel cuts up the boundaries that FlashAttention is given; use DDP, or sdpa"


class PackedCollator:
    """Turns packed rows, or the unpacked rows of one pack, into a batch for ``model(**batch)``.

    It calls ``prepare`` on the model. A model whose examples cannot be kept apart is refused with an
    ``IsolationError``.

    Args:
        model: A transformers model. A config will do for a model that has only attention, but prepares nothing.
        processor: For rows with images, the model's processor. For a masked language model, the tokenizer; by
            default, the one saved with the model.
        pad_to_length, pad_to_multiple_of: Pad each row, so that ``torch.compile`` sees few shapes.
        keep_columns: Further per-token columns to put in the batch, padded with zeros.
        example_columns: Columns to put in the batch with one value for each example, in order. Take them out again
            before you call the model. A classifier's ``label``, if ``pack`` was told to keep it, becomes ``labels``.
        weighting: ``"token"`` gives each trained token the same weight in the loss, and ``"example"`` each example.
        mlm_probability: The share of tokens that a masked language model is to predict.
    """

    def __init__(
        self,
        model: parts.ModelOrConfig,
        processor: "TokenizerLike | None" = None,
        *,
        pad_to_length: int | None = None,
        pad_to_multiple_of: int | None = None,
        keep_columns: Sequence[str] = (),
        example_columns: Sequence[str] = (),
        weighting: str = "token",
        mlm_probability: float = 0.15,
    ) -> None:
        check_choice("weighting", weighting, ("token", "example"))
        self.weighting = weighting
        self.example_columns = check_names("example_columns", example_columns)
        self.pad_to_length = check_optional_int("pad_to_length", pad_to_length, MAX_PACK_TOKENS)
        self.pad_to_multiple_of = check_optional_int("pad_to_multiple_of", pad_to_multiple_of, MAX_PACK_TOKENS)
        self.keep_columns = check_names("keep_columns", keep_columns)
        if not isinstance(mlm_probability, int | float) or not 0 < mlm_probability <= 1:
            raise SetupError(f"mlm_probability must be above 0 and at most 1, got {mlm_probability!r}")
        self.columns = {*COLUMNS_READ, *self.keep_columns, *self.example_columns}
        self._config, inner = parts.config_of(model), parts.unwrap(model)
        self._has_model, self._is_classifier = isinstance(inner, PreTrainedModel), parts.is_classifier(model)
        self.has_pairs = self._config.is_encoder_decoder and not self._is_classifier
        if self.has_pairs and not self._has_model:
            raise SetupError("packed pairs need the encoder-decoder model itself, not its config")
        self._model = weakref.ref(inner) if self._has_model else None
        self._learn_from(model, inner if self._has_model else without_weights(self._config))
        if self.is_flat and isinstance(model, torch.nn.DataParallel):
            raise IsolationError(CUTS_FLASH_BOUNDARIES)
        is_masked_lm = not self._is_causal and parts.is_masked_lm(model)
        self._masker = Masker(self._config.get_text_config(), processor, mlm_probability) if is_masked_lm else None
        self._images: ImageInputs | None = None
        if takes_images(processor):
            if not self._has_model or not self._shifts_labels:
                raise SetupError(
                    "images need the model itself, not its config, and a head that predicts the next token"
                )
            self._images, self._rotary = ImageInputs(processor), RotaryPositions.of(inner)
            check_with_images(inner, processor, self)

    def _learn_from(self, given: parts.ModelOrConfig, model: PreTrainedModel) -> None:
        """``model`` has no weights if only a config was given."""
        if self._has_model:
            installation = prepare_model(given)
            installation.columns |= self.columns
        behaviour = installation.behaviour if self._has_model else checked_behaviour(model, given)
        backbone, config = parts.path_to_backbone(model)[-1], parts.text_config_of(given)
        is_flash = "flash" in attention_implementation(config, self._config)
        is_by_layer = behaviour.method == Method.LAYERS and not self._is_classifier
        #: The batch is one row, with the boundaries that FlashAttention takes.
        self.is_flat = is_flash and is_by_layer
        needs_no_help = behaviour.finds_examples and (
            not is_flash or (self.is_flat and passes_on_attention_arguments(type(backbone)))
        )
        self._needs_preparing = behaviour.method == Method.UNPADDED if self._is_classifier else not needs_no_help
        if self._needs_preparing and not self._has_model and (not is_by_layer or any(mixers_in(backbone))):
            raise IsolationError(
                f"a {config.model_type} model keeps the examples of a pack apart only once it is prepared. Pass the "
                "model itself, not its config, or use dataset.bucket(...) with PaddingCollator"
            )
        self._is_causal, self._shifts_labels = behaviour.causal, parts.shifts_labels(given, behaviour.causal)
        self._first_position = parts.first_position(config, behaviour.counts_from_padding)
        self._takes_token_types = c.TOKEN_TYPE_IDS in inspect.signature(type(backbone).forward).parameters
        self._decoder_start = decoder_start(model) if self.has_pairs else None

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_model": None}

    @property
    def model(self) -> PreTrainedModel | None:
        """None for a config, and in a copy such as a loader's worker has."""
        return self._model() if self._model else None

    @property
    def makes_one_row(self) -> bool:
        """Of unpacked rows."""
        return not self._is_classifier

    @property
    def takes_images(self) -> bool:
        return self._images is not None

    @property
    def blank_image_tokens(self) -> int:
        return self._images.blank_tokens if self._images else 0

    @property
    def _pad_id(self) -> int:
        """Read late, since a classifier finds an example's end by it, and users often set it after an error."""
        return getattr(self._config.get_text_config(), "pad_token_id", None) or 0

    def __call__(self, rows: Sequence[Row]) -> Batch:
        rows = as_declared(rows)
        per_example = {name: example_values(rows, name) for name in self.example_columns}
        batch = self._one_row_each(rows) if self._is_classifier else self._packs(rows)
        has_packs, has_images = SEGMENT_IDS in batch and bool((batch[SEGMENT_IDS] > 1).any()), "pixel_values" in batch
        needs_preparing = self._needs_preparing or c.LOSS_WEIGHTS in batch or has_images
        batch[c.INPUT_IDS] = marked(batch[c.INPUT_IDS], needs_preparing, has_packs, has_images)
        return batch | {name: values for name, values in per_example.items() if name not in batch}

    def _packs_in(self, rows: Sequence[Row]) -> list[Pack]:
        extra = [c.TOKEN_TYPE_IDS, *self.keep_columns] if self._takes_token_types else self.keep_columns
        packs = packs_in(rows, extra, TARGET if self.has_pairs else INPUT)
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
        batch[c.ATTENTION_MASK] = _segment_ids([_lengths(single, c.INPUT_IDS) for single in singles], width)
        label = class_column(rows)
        if label is not None:
            labels = example_values(rows, label)
            batch[c.LABELS] = labels if labels.is_floating_point() else labels.long()
        return batch

    def _packs(self, rows: Sequence[Row]) -> Batch:
        packs = self._packs_in(rows)
        examples = [example for pack in packs for example in pack]
        files = take_images(examples, self._images)
        for example in examples if self._shifts_labels else ():
            example[c.LABELS] = np.append(c.IGNORE, example.get(c.LABELS, example[c.INPUT_IDS])[1:].astype(np.int64))
        if self._masker is not None:
            self._masker(examples)
        settle_weights(examples, always=c.LOSS_WEIGHTS in self.keep_columns)
        if self.weighting == "example":
            weigh_examples_equally(examples)
        packs = [examples] if self.is_flat and self.pad_to_length is None else packs
        batch = self._pairs(packs) if self.has_pairs else self._sequences(packs, files)
        if c.LOSS_WEIGHTS in batch:
            batch |= weight_entries(batch[c.LOSS_WEIGHTS])
        if self.weighting == "example":
            counts = torch.tensor([sum((each[c.LABELS] != c.IGNORE).any() for each in pack) for pack in packs])
            batch[LOSS_ITEMS] = counts.view(len(batch[c.INPUT_IDS]), -1).sum(dim=1)
        if c.LABELS in batch and (batch[c.LABELS] == c.IGNORE).all():
            batch[c.LABELS] = batch[c.LABELS].as_subclass(NoLabels)
        return batch

    def _sequences(self, packs: list[Pack], files: list[list[ImageFile]]) -> Batch:
        real, width = [_lengths(pack, c.INPUT_IDS) for pack in packs], self._width(packs, c.INPUT_IDS)
        pixels = self._images.inputs([example for pack in packs for example in pack], files) if self._images else {}
        blank_image = int(_lengths(packs[-1], c.INPUT_IDS).sum() - real[-1].sum())  # it counts as padding
        width += padded_width(blank_image, None, self.pad_to_multiple_of)
        batch = {name: self._join(packs, name, width, pad_value(name, self._pad_id)) for name in packs[0][0]}
        lengths = [_with_padding(_lengths(pack, c.INPUT_IDS), width) for pack in packs]
        batch[c.POSITION_IDS] = padded([ranges(self._first_position, row) for row in lengths], width, 0)
        batch[SEGMENT_IDS] = _segment_ids(real, width)
        if pixels:  # the prepared model gives a kernel its boundaries, which the vision tower must not get
            batch |= pixels | {c.POSITION_IDS: self._with_rotary(batch[c.POSITION_IDS], packs, files, pixels)}
        elif self.is_flat:
            batch = {name: values.view(1, -1) for name, values in batch.items()}
            batch[SEGMENT_IDS] = _segment_ids(real, width, in_one_row=True)
            batch |= flash_arguments(np.concatenate(lengths))
        # Trainer switches the cache off in the config. A batch of tensors alone can then be dispatched to other ranks.
        configs = (self._config, self._config.get_text_config())
        is_cache_off = self._has_model and all(getattr(config, "use_cache", None) is False for config in configs)
        return batch | ({"use_cache": False} if self._is_causal and not is_cache_off else {})

    def _with_rotary(
        self, positions: torch.Tensor, packs: list[Pack], files: list[list[ImageFile]], pixels: Batch
    ) -> torch.Tensor:
        if self._rotary is None:
            return positions
        counts = [len(own) for own in files] if any(files) else [0] * (len(files) - 1) + [1]
        by_example = iter(self._rotary([example for pack in packs for example in pack], counts, pixels))
        positions = positions.repeat(4, 1, 1)
        for row, pack in enumerate(packs):
            rotary = np.concatenate([next(by_example) for _ in pack], axis=1)
            positions[1:, row, : rotary.shape[1]] = torch.from_numpy(rotary)
        return positions

    def _pairs(self, packs: list[Pack]) -> Batch:
        for example in (example for pack in packs for example in pack):
            target = np.where(example[c.LABELS] == c.IGNORE, self._pad_id, example[c.LABELS])
            example["decoder_input_ids"] = decoder_inputs(target, self._decoder_start)
        batch = {}
        for tokens, segments in ((c.INPUT_IDS, SEGMENT_IDS), (c.LABELS, TARGET_SEGMENT_IDS)):
            width = self._width(packs, tokens)
            batch[tokens] = self._join(packs, tokens, width, pad_value(tokens, self._pad_id))
            batch[segments] = _segment_ids([_lengths(pack, tokens) for pack in packs], width)
        fills = {"decoder_input_ids": self._pad_id, c.LOSS_WEIGHTS: 0}
        return batch | {name: self._join(packs, name, width, fills[name]) for name in fills if name in packs[0][0]}

    def _width(self, packs: list[Pack], name: str) -> int:
        longest = max(int(_lengths(pack, name).sum()) for pack in packs)
        return padded_width(longest, self.pad_to_length, self.pad_to_multiple_of)

    @staticmethod
    def _join(packs: list[Pack], name: str, width: int, fill: int) -> torch.Tensor:
        return padded([np.concatenate([example[name] for example in pack]) for pack in packs], width, fill)


def _lengths(pack: Pack, name: str) -> Ints:
    return np.array([len(example[name]) for example in pack], np.int64)


def _with_padding(lengths: Ints, width: int) -> Ints:
    """Padding counts as examples, none longer than a real one, so that its positions exist in the model."""
    whole, rest = divmod(width - int(lengths.sum()), int(lengths.max()))
    padding = np.append(np.full(whole, lengths.max()), rest)
    return np.append(lengths, padding[padding > 0])


def _segment_ids(lengths: list[Ints], width: int, in_one_row: bool = False) -> torch.Tensor:
    firsts = np.cumsum([0, *map(len, lengths)]) * in_one_row + 1
    ids = padded([np.repeat(firsts[n] + np.arange(len(row)), row) for n, row in enumerate(lengths)], width, 0)
    return ids.view(1, -1) if in_one_row else ids
