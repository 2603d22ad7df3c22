"""A chunk of a stream, from Python rows to Arrow and back."""

from collections.abc import Collection
from typing import Any, TypeAlias

import pyarrow as pa
from datasets import Features
from datasets.arrow_writer import TypedSequence
from datasets.features.features import require_storage_cast

from hf_packing.core.columns import IMAGES
from hf_packing.core.errors import DataError
from hf_packing.core.image_files import IMAGES_OF_EXAMPLES
from hf_packing.core.types import JsonObject
from hf_packing.tables.lists import one_batch
from hf_packing.tables.source import cast_whole

#: Rows as the stream gives them: an Arrow table, or dicts.
Chunk: TypeAlias = "pa.Table | list[JsonObject]"


def joined(chunks: list[Chunk]) -> Chunk:
    chunks = [chunk for chunk in chunks if len(chunk)]
    if chunks and isinstance(chunks[0], pa.Table):
        return pa.concat_tables(chunks, promote_options="permissive")
    return [row for chunk in chunks for row in chunk]


def as_rows(chunk: Chunk, features: Features | None) -> list[JsonObject]:
    """Decoded, as ``map`` would pass them."""
    if not isinstance(chunk, pa.Table):
        return list(chunk)
    features = features or Features.from_arrow_schema(chunk.schema)
    columns = features.decode_batch(chunk.to_pydict())
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


def as_batch(chunk: Chunk, names: Collection[str] | None, features: Features | None = None) -> pa.RecordBatch:
    """The columns among ``names`` in Arrow. With no ``names``, every column that Arrow can hold."""
    if isinstance(chunk, pa.Table):
        return one_batch(chunk.select([name for name in chunk.column_names if names is None or name in names]))
    columns = {}
    for name in dict.fromkeys(name for row in chunk for name in row if names is None or name in names):
        try:
            columns[name] = _to_arrow([row.get(name) for row in chunk], name, features or Features())
        except DataError:
            raise
        except (ValueError, TypeError, OverflowError, pa.ArrowException) as error:
            if names is not None:
                raise DataError(f"column {name!r} holds values that do not share one type: {error}") from error
    return pa.RecordBatch.from_pydict(columns or {"": pa.nulls(len(chunk))})


def other_columns(chunk: Chunk, known: set[str]) -> dict[str, pa.DataType | None]:
    """The types of the columns that have a value here and are not ``known``. None where Arrow has no type."""
    if isinstance(chunk, pa.Table):
        names = [name for name in chunk.column_names if name not in known and chunk[name].null_count < len(chunk)]
        return {name: chunk[name].type for name in names}
    unknown = set[str]().union(*chunk) - known
    values = {name: next((row[name] for row in chunk if row.get(name) is not None), None) for name in sorted(unknown)}
    values = {name: value for name, value in values.items() if value is not None}
    batch = as_batch([values], None)
    return {name: batch[name].type if name in batch.schema.names else None for name in values}


def _to_arrow(values: list[Any], name: str, features: Features) -> pa.Array:
    if name == IMAGES:  # the first rows may have no image to show the type
        is_flat = any(isinstance(item, dict) for value in values for item in value or ())
        kind = IMAGES_OF_EXAMPLES.value_type if is_flat else IMAGES_OF_EXAMPLES
        return pa.array(values, features.arrow_schema.field(name).type if name in features else kind)
    if name in features and require_storage_cast(features[name]):  # images, classes and JSON have their own encoding
        return pa.array(TypedSequence(features.encode_column(values, name), type=features[name]))
    try:
        array = pa.array(values)
    except (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError):
        # Tensors, images, or arrays of several types.
        plain_values = [value.tolist() if hasattr(value, "tolist") else value for value in values]
        array = pa.array(TypedSequence(plain_values))
    return cast_whole(name, array, features.arrow_schema.field(name).type) if name in features else array


def features_of(chunk: Chunk, batch: pa.RecordBatch) -> Features:
    """The features of a stream that declares none, from its first rows."""
    features = Features.from_arrow_schema(batch.schema)
    if not isinstance(chunk, pa.Table):
        for name in features:
            if pa.types.is_struct(batch[name].type):
                features[name] = TypedSequence([row.get(name) for row in chunk]).get_inferred_type()
    return features
