"""Every row is held to the schema. One that contradicts it raises a ``DataError`` that says what to set."""

import numpy as np
import pyarrow as pa

from hf_packing.core import columns as c
from hf_packing.core.errors import MAX_ROW_TOKENS, DataError
from hf_packing.core.ragged import Flags, Ints, Ragged, any_between, group_sums, offsets_of
from hf_packing.core.schema import INPUT, TARGET, Role, check_one_tokenizer, merged
from hf_packing.core.stamp import declared_by
from hf_packing.tables.block import Block
from hf_packing.tables.examples import Examples
from hf_packing.tables.lists import Lists, to_numpy
from hf_packing.tables.survey import rows_that_use

_INT32 = np.iinfo(np.int32)


def check_rows(block: Block) -> None:
    """Call it after the block's notes are in the ledger."""
    lengths, schema = block.lengths, block.schema
    block.refuse_rows(
        lengths > MAX_ROW_TOKENS,
        lambda row: f"it has {lengths[row]:,} tokens, and the limit for a row is {MAX_ROW_TOKENS:,}",
    )
    _check_stamps(block)
    unforeseen = [name for name in (c.LABELS, *c.LOSS_MASKS, c.LOSS_WEIGHTS) if name not in schema.columns]
    for name in unforeseen if schema.has_bundles else [*unforeseen, c.BUNDLE_SIZES]:
        if block.has(name):
            block.refuse_rows(
                to_numpy(block.batch[name].is_valid()),
                f"values of {name!r} appear only after the first rows; give them to every row, "
                "or declare the column in the stream's features=",
            )
    for name in sorted(schema.with_role(Role.IGNORED).keys() & {*c.LOSS_MASKS, *c.BOUNDARIES}):
        block.refuse_rows(
            rows_that_use(block.batch, name) & block.usable,
            f"it needs its {name!r}, which is only a raw column in the first rows: encode those with .encode(template)",
        )
    for name, lists in block.token_columns.items():
        if schema.columns[name].sequence == INPUT:
            check_length(block, name, lists.lengths, block.usable)
        if name in (c.INPUT_IDS, c.LABELS):
            _check_ids(block, name, lists)
        if name == c.LOSS_WEIGHTS or (name in c.LOSS_MASKS and pa.types.is_floating(lists.values.type)):
            _check_weights(block, name, lists)


def check_length(block: Block, name: str, lengths: Ints, rows: Flags) -> None:
    """In these rows, the column must be as long as ``input_ids``."""
    for_pairs = "if these are pairs, pass max_target_length to pack or encode them with Seq2SeqTemplate"
    for_weights = "to join weighted and unweighted chats, encode them all with loss_weights=True"
    hint = {c.LABELS: for_pairs, c.LOSS_WEIGHTS: for_weights}.get(name, "mend or remove it")
    block.refuse_rows(
        rows & (lengths != block.lengths),
        lambda row: (
            f"column {name!r} has length {lengths[row]}, but input_ids has length {block.lengths[row]}; "
            f"{hint}, or name it in keep_columns of pack if it is not per token"
        ),
    )


def _check_stamps(block: Block) -> None:
    declarations = [declared_by(stamp) for stamp in block.ledger.stamps]
    check_one_tokenizer(merged([block.schema, *declarations]))
    has_pairs = any(TARGET in schema.sequences for schema in declarations)
    if has_pairs and c.LABELS in block.token_columns and TARGET not in block.schema.sequences:
        raise DataError("source and target pairs follow rows of another kind: pack them apart, with max_target_length")


def _check_ids(block: Block, name: str, lists: Lists) -> None:
    faults = {}
    if lists.values.null_count:
        faults["a null"] = to_numpy(lists.values.is_null())
    if not (pa.types.is_integer(lists.values.type) or pa.types.is_null(lists.values.type)):
        faults[f"values of type {lists.values.type}"] = np.ones(len(lists.values), bool)
    else:
        ids = lists.numbers()
        is_narrow = np.can_cast(ids.dtype, np.int32)
        if not is_narrow and len(ids) and (ids.max() > _INT32.max or ids.min() < _INT32.min):
            faults["an id that does not fit in 32 bits"] = (ids > _INT32.max) | (ids < _INT32.min)
    for fault, flags in faults.items():
        is_faulty = any_between(flags, lists.starts, lists.starts + lists.lengths)
        block.refuse_rows(is_faulty & block.usable, f"column {name!r} holds {fault}")


def _check_weights(block: Block, name: str, lists: Lists) -> None:
    values = to_numpy(lists.values.cast(pa.float64()).fill_null(np.nan if name == c.LOSS_WEIGHTS else 0))
    if name == c.LOSS_WEIGHTS:
        faults, problem = ~(np.isfinite(values) & (values >= 0)), f"{name} must be numbers from 0 up"
    else:
        faults = (values != 0) & (values != 1)
        problem = f"column {name!r} holds a fraction. If these are weights, name the column {c.LOSS_WEIGHTS!r}"
    block.refuse_rows(any_between(faults, lists.starts, lists.starts + lists.lengths) & block.usable, problem)


def check_kind_of_labels(block: Block, examples: Examples) -> None:
    """Refuse classes among labels that are tokens, and the reverse, where the kind was inferred.

    Only an example whose first label is trained can be harmed, and that label shows which ones to look into.
    """
    schema = block.schema
    if not schema.labels_are_tokens and schema.largest_class is None:
        return
    columns = [block.token_columns[name].ragged() for name in (c.INPUT_IDS, c.LABELS)]
    ids, labels = (
        Ragged(each.values, each.starts[examples.rows] + examples.starts, examples.lengths) for each in columns
    )
    firsts = labels.values[labels.starts].astype(np.int64)
    suspects = np.flatnonzero((firsts != c.IGNORE) & ((firsts == ids.values[ids.starts]) != schema.labels_are_tokens))
    if not len(suspects):
        return
    tokens, targets = ids.flat(suspects).astype(np.int64), labels.flat(suspects).astype(np.int64)
    offsets = offsets_of(examples.lengths[suspects])
    trained, equal = group_sums(targets != c.IGNORE, offsets), group_sums(targets == tokens, offsets)
    if schema.largest_class is None:
        is_faulty, contrast = 2 * equal < trained, "differ from its tokens, and those of other rows do not"
    else:
        # A few classes may equal their tokens by chance, but none lies above the largest.
        is_beyond = group_sums(targets > schema.largest_class, offsets) > 0
        is_faulty = is_beyond & (equal == examples.lengths[suspects]) & (equal > 1)
        contrast = "are its own tokens, and those of other rows are classes"
    block.refuse_rows(
        is_faulty,
        f"its labels {contrast}. Pass mask_first_label=True if each label is predicted from the token before it, "
        "or False if the labels are classes",
        examples.rows[suspects],
    )
