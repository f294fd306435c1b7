"""Prediction files, and the run record (`<file>.run.json`) that says how each was made."""

import csv
import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TextIO

from kbvqa_hf import __version__
from kbvqa_hf.data.questions import Questions
from kbvqa_hf.data.row_keys import RowKey, find_row_losses
from kbvqa_hf.data.sources import resolve_source
from kbvqa_hf.normalization import stem_answer
from kbvqa_hf.utils.files import compute_file_digest, fsync_file, write_atomic
from kbvqa_hf.utils.tables import escape_cell

type Rows = Iterable[dict[str, Any]]
type RunRecord = dict[str, Any]


def _write_jsonl(rows: Rows, file: TextIO) -> None:
    for row in rows:
        file.write(json.dumps(row, ensure_ascii=False, default=str) + "\n")


def _write_csv(rows: Rows, file: TextIO) -> None:
    file.write("\N{BYTE ORDER MARK}")  # Otherwise Excel reads the file in the system's code page.
    writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
    columns: list[str] = []
    for row in rows:
        if not columns:
            columns = list(row)
            writer.writerow(map(escape_cell, columns))
        writer.writerow(escape_cell(row.get(name)) for name in columns)


def _write_okvqa(rows: Rows, file: TextIO) -> None:
    """Write the VQA results format. OK-VQA's script compares stemmed answers, and looks up ids as integers."""
    results = []
    for row in rows:
        question_id = str(row["question_id"])
        is_integer = question_id.isdecimal() and str(int(question_id)) == question_id
        answer = stem_answer(row["answer"] or "")
        results.append({"question_id": int(question_id) if is_integer else question_id, "answer": answer})
    json.dump(results, file)


def _write_aokvqa(rows: Rows, file: TextIO) -> None:
    results = {}
    for row in rows:
        choice = {"multiple_choice": row["multiple_choice"]} if row.get("multiple_choice") else {}
        results[row["question_id"]] = choice | {"direct_answer": row["answer"] or ""}
    json.dump(results, file)


WRITERS: dict[str, Callable[[Rows, TextIO], None]] = {
    "jsonl": _write_jsonl,
    "csv": _write_csv,
    "okvqa": _write_okvqa,
    "aokvqa": _write_aokvqa,
}
TABLE_FORMATS = ("jsonl", "csv")


def resolve_format(path: Path, format: str | None, benchmark: str | None) -> str:
    """Return `format` or, by default, that of the suffix. `.json` is the benchmark's submission format."""
    format = format or {".jsonl": "jsonl", ".csv": "csv", ".json": benchmark}.get(path.suffix.lower())
    if format is None or format not in WRITERS:
        raise ValueError(f"The format of {path} is unknown. End it in .jsonl or .csv, or pass `format=`.")
    return format


def get_record_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.run.json")


def _get_pending_record_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.run.json.pending")


def read_record(path: str | Path) -> RunRecord | None:
    """Return the models and settings behind a prediction file, or None if `predict` left no record of it."""
    path = Path(path)
    pending_record = _parse_record(_get_pending_record_path(path))
    if pending_record and path.is_file() and pending_record["digest"] == compute_file_digest([path]):
        return pending_record
    return _parse_record(get_record_path(path))


def _parse_record(record_path: Path) -> RunRecord | None:
    try:
        record = json.loads(record_path.read_bytes())
    except FileNotFoundError, ValueError:
        return None
    return record if isinstance(record, dict) and {"written_by", "digest"} <= record.keys() else None


def read_answered_keys(path: Path) -> list[RowKey]:
    """Return the keys of the rows of a prediction file that did not fail. The file must have a record."""
    record = read_record(path) or {}
    if "row_keys" in record:
        return list(map(RowKey.parse, record["row_keys"]))
    # Records of version 0.1.0 have no keys, so the file's own columns identify its rows.
    if record["format"] in TABLE_FORMATS:
        return [row.get_key(None) for row in resolve_source(path).read_rows() if not row.values.get("error")]
    results = json.loads(path.read_bytes())
    question_ids = results if isinstance(results, dict) else [result["question_id"] for result in results]
    return [RowKey(question_id=str(question_id)) for question_id in question_ids]


def find_prediction_losses(path: Path, questions: Questions, row_keys: Sequence[RowKey] | None = None) -> list[str]:
    """Return what replacing `path` would lose, if the rows `row_keys` (by default all `questions`) are answered."""
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a directory. Pass a file, such as {path / 'predictions.csv'}.")
    record = read_record(path)
    if record is None:
        existing_names = [file.name for file in (path, get_record_path(path)) if file.exists()]
        return [f"{name}, which was not written by `predict`" for name in existing_names]
    if not path.exists():
        return []
    if record["digest"] != compute_file_digest([path]):
        return ["the changes made since `predict` wrote it, as it was edited"]
    try:
        stored_keys = read_answered_keys(path)
    except ValueError:
        return ["its answers, which cannot be compared with the new questions"]
    if stored_keys and stored_keys[0].question is None and record["questions"] != questions.name:
        return [f"its {len(stored_keys):,} answers to {record['questions']}"]
    return find_row_losses(stored_keys, questions.row_keys if row_keys is None else row_keys, "answers")


def write_predictions(rows: Rows, format: str, path: Path) -> None:
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        WRITERS[format](rows, file)
    fsync_file(path)


def publish_predictions(staged_path: Path, path: Path, record: RunRecord) -> None:
    """Replace `path` and its record. After a crash at any step, `read_record` matches the file that is in place."""
    record = {"written_by": f"kbvqa-hf {__version__}", "digest": compute_file_digest([staged_path])} | record
    pending_path = _get_pending_record_path(path)
    if pending_path.exists() and read_record(path) == _parse_record(pending_path):
        pending_path.replace(get_record_path(path))
    write_atomic(pending_path, (json.dumps(record, indent=2) + "\n").encode())
    staged_path.replace(path)
    pending_path.replace(get_record_path(path))
