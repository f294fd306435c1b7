"""The column names of question tables, and the file formats of other benchmarks and evaluation tools."""

import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any

from kbvqa_hf.utils.tables import MAX_FILE_BYTES, Table, TableRow, is_empty, read_table, read_text

COLUMN_NAMES = {
    "question_id": ("question_id", "qid"),
    "image": ("image", "photo", "picture", "img", "image_path", "photo_path", "image_file", "image_url", "photo_url",
              "file_name", "file", "path", "url", "image_name"),
    "question": ("question", "questions", "query"),
    "answers": ("answers", "direct_answers", "references", "answer", "reference", "ground_truth"),
    "choices": ("choices", "options"),
    "correct_choice_idx": ("correct_choice_idx",),
    "category": ("category",),
}  # fmt: skip
"""The aliases of each standard column, in order of precedence."""

Record = Mapping[str, Any]
"""A row of a table. That of a VQA document also has the `VQA_HEADER_FIELDS`."""


@dataclass(frozen=True)
class FileFormat:
    """A mapping from another project's fields to the standard columns."""

    name: str
    signature: tuple[str, ...]
    """The fields that identify the format."""
    columns: Mapping[str, Callable[[Record], object]] = field(default_factory=dict)
    """Derived columns. One is skipped if the table already has it, or if it is None in the first row."""
    json_columns: tuple[str, ...] = ()
    """Columns of mixed types, which become JSON text so that Parquet can store them."""
    suffix: str = ""
    """The required file suffix, if `signature` is too common to identify the format."""


def select_field(*paths: str) -> Callable[[Record], object]:
    """Return a function that reads the first of the dotted `paths` that a record has."""

    def get_value(record: Record) -> object:
        for path in paths:
            value: Any = record
            for key in path.split("."):
                value = value.get(key) if isinstance(value, Mapping) else None
            if value is not None:
                return value
        return None

    return get_value


def _get_coco_file_name(record: Record) -> str | None:
    if not (subset := record.get("data_subtype")) or record.get("image_id") is None:
        return None
    return f"COCO_{subset.replace('-dev', '')}_{int(record['image_id']):012d}.jpg"


def _get_first_response(record: Record) -> object:
    response = record["filtered_resps"]
    while isinstance(response, list) and len(response) == 1:
        response = response[0]
    return response or ""


_INFOSEEK_ID = {"question_id": select_field("data_id")}
_LMMS_EVAL = FileFormat(
    "lmms-eval",
    ("doc_id", "filtered_resps"),
    {
        # Recent versions omit `doc`. Their VQA tasks log the id in `submission`.
        "question_id": select_field("doc.question_id", "submission.question_id"),
        "image": select_field("submission.image"),
        "question": select_field("doc.question"),
        "prompt": select_field("input"),
        "answers": select_field("doc.answers", "doc.answer"),
        "prediction": _get_first_response,
    },
)
QUESTION_FORMATS = (
    FileFormat(
        "OK-VQA",
        ("question_types", "question_type", "answers"),
        {
            "image": _get_coco_file_name,
            "stemmed_answers": lambda record: [answer["answer"] for answer in record["answers"]],
            "category": lambda record: record["question_types"][record["question_type"]],
        },
    ),
    FileFormat(
        "VQAv2",
        ("data_subtype", "question_id"),
        {"image": _get_coco_file_name, "category": select_field("answer_type")},
    ),
    FileFormat("TextVQA", ("image_id", "set_name"), {"image": "{image_id}.jpg".format_map}),
    FileFormat("VizWiz", ("answers", "answer_type"), {"category": select_field("answer_type")}),
    FileFormat(
        "InfoSeek",
        ("data_id", "image_id"),
        _INFOSEEK_ID | {"image": select_field("image_id"), "category": select_field("question_type")},
        json_columns=("answer_eval",),
    ),
    FileFormat("LLaVA", ("question_id", "image", "text"), {"question": select_field("text")}),
    FileFormat("VLMEvalKit", ("index", "question"), {"question_id": select_field("index")}, suffix=".tsv"),
    _LMMS_EVAL,
)
PREDICTION_FORMATS = (
    FileFormat("InfoSeek", ("data_id",), _INFOSEEK_ID),
    FileFormat("LLaVA", ("question_id", "prompt", "text"), {"prediction": select_field("text")}),
    _LMMS_EVAL,
)

VQA_HEADER_FIELDS = ("data_subtype", "question_types")
"""The top-level fields of VQAv2's and OK-VQA's documents that each row needs."""
COMPANION_FILES = {
    "question_id": re.compile("OpenEnded_|questions|annotations"),
    "data_id": re.compile("_qtype"),
}
"""For formats that split a row over two files: the join column, and the parts in which the file names differ."""


def open_question_table(path: Path, required: Collection[str] = ()) -> Table:
    """Open a table like `read_table`, with its bad rows. The rows of a VQA document get its `VQA_HEADER_FIELDS`."""
    document = read_json_object(path) or {}
    header = {name: document[name] for name in VQA_HEADER_FIELDS if name in document}
    records = document.get("annotations") or document.get("questions")
    if header and isinstance(records, list) and all(isinstance(record, dict) for record in records):
        return replace(create_table(path, [header | record for record in records]), keep_bad_rows=True)
    expected = [*chain.from_iterable(COLUMN_NAMES.values()), "data_id", "doc_id"]
    return read_table(path, expected, keep_bad_rows=True, required=[COLUMN_NAMES[name] for name in required])


def read_json_object(path: Path) -> dict[str, Any] | None:
    """Return the contents of a .json file that is one object, or None for any other file.

    Raises:
        ValueError: If the object is malformed or repeats a key.
    """

    def build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(contents := dict(pairs)) < len(pairs):
            duplicate = next(key for key, _ in pairs if contents.pop(key, pairs) is pairs)
            raise ValueError(f"{path}: the key {duplicate!r} appears twice in one object. Keep one.")
        return contents

    if path.suffix.lower() != ".json" or not path.is_file() or path.stat().st_size > MAX_FILE_BYTES:
        return None
    text = read_text(path).lstrip()
    if not text.startswith("{"):
        return None
    try:
        document, end = json.JSONDecoder(object_pairs_hook=build_object).raw_decode(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"{path} is not a JSON list or object: {error}.") from None
    is_json_lines = bool(text[end:].strip())
    return None if is_json_lines else document


def create_table(path: Path, records: Sequence[Record]) -> Table:
    """Return `records` as a table whose rows are numbered from 1."""
    columns = tuple(dict.fromkeys(name for record in records for name in record))

    def read_rows() -> Iterator[TableRow]:
        for line, record in enumerate(records, 1):
            yield TableRow(line, {name: None if is_empty(record.get(name)) else record[name] for name in columns})

    return Table(path, columns, read_rows)


def join_companion_file(table: Table) -> Table:
    """Add the columns of the file that officially accompanies `table`'s, if it is in the same directory.

    VQAv2 keeps questions and answers in separate files, and InfoSeek keeps the question types in another.
    """
    path = table.path
    key = "data_id" if set(VQA_HEADER_FIELDS).isdisjoint(table.columns) else "question_id"
    if key not in table.columns:
        return table
    common_name = COMPANION_FILES[key].sub("", path.name)
    for sibling in sorted(path.parent.iterdir()):
        if sibling.name != path.name and COMPANION_FILES[key].sub("", sibling.name) == common_name:
            companion = replace(open_question_table(sibling), keep_bad_rows=False)
            added_columns = [name for name in companion.columns if name not in table.columns]
            if key in companion.columns and added_columns:
                return _join_tables(table, companion, key, added_columns)
    return table


def _join_tables(table: Table, companion: Table, key: str, added_columns: list[str]) -> Table:
    added_cells = {str(row.cells[key]): {name: row.cells[name] for name in added_columns} for row in companion}

    def read_rows() -> Iterator[TableRow]:
        for row in table.read_rows():
            if (cells := added_cells.get(str(row.cells[key]))) is None:
                error = f"{companion.path.name} has no row with {key} {row.cells[key]!r}."
                yield TableRow(row.line, row.cells | dict.fromkeys(added_columns), row.error or error)
            else:
                yield TableRow(row.line, row.cells | cells, row.error)

    return replace(table, columns=(*table.columns, *added_columns), read_rows=read_rows)


def apply_format(table: Table, formats: Sequence[FileFormat]) -> Table:
    """Return `table` with the derived columns of the first of `formats` that it matches, or unchanged."""
    for file_format in formats:
        has_suffix = not file_format.suffix or str(table.path).lower().endswith(file_format.suffix)
        if has_suffix and set(file_format.signature).issubset(table.columns):
            return _derive_columns(table, file_format)
    return table


def _derive_columns(table: Table, file_format: FileFormat) -> Table:
    def derive_cells(row: TableRow, names: Collection[str]) -> TableRow:
        try:
            derived = {name: file_format.columns[name](row.cells) for name in names}
        except (KeyError, TypeError, ValueError) as error:
            message = f"it does not have {file_format.name}'s format ({error!r})."
            return TableRow(row.line, row.cells | dict.fromkeys(names), row.error or message)
        for name in file_format.json_columns:
            if isinstance(row.cells.get(name), list | dict):
                derived[name] = json.dumps(row.cells[name], ensure_ascii=False)
        return TableRow(row.line, row.cells | derived, row.error)

    names = [name for name in file_format.columns if not table.find_column(*COLUMN_NAMES.get(name, [name]))]
    rows = (derive_cells(row, names) for row in table.read_rows())
    if first_row := next((row for row in rows if not row.error), None):
        names = [name for name in names if first_row.cells[name] is not None]
    columns = (*(name for name in table.columns if name != "question_types"), *names)

    def read_rows() -> Iterator[TableRow]:
        for row in table.read_rows():
            row = derive_cells(row, names)
            yield TableRow(row.line, {name: row.cells[name] for name in columns}, row.error)

    return replace(table, columns=columns, read_rows=read_rows)
