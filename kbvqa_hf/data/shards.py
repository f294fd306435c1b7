"""The typed columns of a built dataset, and its Parquet files."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from datasets import Features, Image, List, Value

from kbvqa_hf.utils.files import fsync_file

ROW_GROUP_ROWS = 100
"""The Hub's viewer requires small row groups for datasets with images."""
ROW_GROUP_BYTES = 32 * 2**20
SHARD_BYTES = 400 * 2**20

_STRINGS = List(Value("string"))
_CANDIDATES = List({"answer": Value("string"), "logprob": Value("float64")})
FEATURES = Features(
    {
        "image": Image(),
        "photo_name": Value("string"),
        "question": Value("string"),
        "answers": _STRINGS,
        "category": Value("string"),
        "choices": _STRINGS,
        "correct_choice_idx": Value("int64"),
        "photo_hash": Value("string"),
        "caption": Value("string"),
        # float64, so that a stored row gives the reader exactly the values that its image does.
        "objects": List({"label": Value("string"), "score": Value("float64"), "box": List(Value("float64"))}),
        "photo_text": _STRINGS,
        "guided_captions": _STRINGS,
        "candidates": _CANDIDATES,
        "weighed_choices": _CANDIDATES,
        "photo_vector": List(Value("float32")),
        "latent_vector": List(Value("float32")),
    }
)


def infer_schema(rows: Iterable[dict[str, Any]]) -> pa.Schema:
    """Return the types of `FEATURES` for its columns, and Arrow's for the others. Mixed types become strings."""
    standard_schema = FEATURES.arrow_schema
    types: dict[str, pa.DataType] = {}
    for chunk in batched(rows, ROW_GROUP_ROWS, strict=False):
        for name in dict.fromkeys(name for row in chunk for name in row):
            if name in FEATURES:
                types[name] = standard_schema.field(name).type
            else:
                types[name] = _widen_type(types.get(name, pa.null()), [row.get(name) for row in chunk])
    # Parquet cannot store a struct without fields.
    return pa.schema({name: pa.string() if "struct<>" in str(type_) else type_ for name, type_ in types.items()})


def _widen_type(current_type: pa.DataType, values: list[Any]) -> pa.DataType:
    if current_type == pa.string():
        return current_type
    try:
        schemas = [pa.schema({"column": type_}) for type_ in (current_type, pa.array(values).type)]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except pa.ArrowException, OverflowError:
        return pa.string()


def to_features(schema: pa.Schema) -> Features:
    inferred_features = Features.from_arrow_schema(schema.remove_metadata())
    return Features({name: FEATURES.get(name, feature) for name, feature in inferred_features.items()})


def merge_schemas(schemas: Sequence[pa.Schema]) -> pa.Schema:
    """Return the union of the splits' columns. `datasets` requires one schema, and fills in missing columns."""
    try:
        return pa.unify_schemas(schemas, promote_options="permissive")
    except pa.ArrowException as error:
        raise ValueError(f"A column has different types in two splits of the dataset: {error}") from None


@dataclass
class ShardWriter:
    """Writes rows to numbered files in the new directory `directory`, with at most one row group in memory."""

    directory: Path
    schema: pa.Schema

    def __post_init__(self) -> None:
        self.directory.mkdir(parents=True)
        self.schema = to_features(self.schema).arrow_schema
        self.files: list[Path] = []
        self._buffer: list[pa.Table] = []
        self._buffer_bytes = 0
        self._writer: pq.ParquetWriter | None = None
        self._string_columns = [field.name for field in self.schema if field.type == pa.string()]

    def write(self, row: dict[str, Any]) -> None:
        row = row | {name: _convert_to_string(row.get(name)) for name in self._string_columns}
        self._buffer.append(pa.Table.from_pylist([row], self.schema))
        self._buffer_bytes += self._buffer[-1].nbytes
        if len(self._buffer) == ROW_GROUP_ROWS or self._buffer_bytes >= ROW_GROUP_BYTES:
            self._flush()

    def finish(self) -> None:
        """Write the buffered rows, and fsync every file."""
        self._flush()
        self.close()
        for path in self.files:
            fsync_file(path)

    def close(self) -> None:
        writer, self._writer = self._writer, None
        if writer:
            writer.close()

    def _flush(self) -> None:
        if not self._buffer:
            return
        if self._writer is None:
            self.files.append(self.directory / f"{len(self.files):05d}.parquet")
            self._writer = pq.ParquetWriter(self.files[-1], self.schema, compression="zstd", use_dictionary=False)
        self._writer.write_table(pa.concat_tables(self._buffer).combine_chunks())
        self._buffer, self._buffer_bytes = [], 0
        if self.files[-1].stat().st_size >= SHARD_BYTES:
            self.close()


def _convert_to_string(value: object) -> str | None:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return None if value is None else str(value)
