"""Reading CSV, TSV, xlsx, JSON and Parquet tables, and escaping cells for CSV."""

import csv
import json
import re
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import dropwhile, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kbvqa_hf.utils.table_headers import (
    HEADER_SEARCH_ROWS,
    GridRow,
    Header,
    MergedText,
    count_expected_names,
    find_header,
    is_empty,
    normalize_column_name,
    number_duplicates,
)

if TYPE_CHECKING:
    from kbvqa_hf.utils.xlsx import Sheet

TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".json", ".parquet", ".xlsx")
MAX_FILE_BYTES = 2**30
"""The limit for formats that are read into memory. Parquet is streamed, and has none."""
SEPARATORS = ",;\t|"
NO_SEPARATOR = "\x1f"
"""A character that text does not contain, for a table of one column."""
FORMULA = re.compile(r"'*(?:\s*[=+\-@]|[\t\r\n])")

_LINE = re.compile(r"[^\r\n]+(?:\r\n?|\n)?|\r\n?|\n")  # str.splitlines also splits at characters that cells may hold.


@dataclass(frozen=True)
class TableRow:
    line: int
    """The row number that an editor or a spreadsheet shows."""
    cells: dict[str, Any]
    """One cell for each column. An empty cell is None."""
    error: str = ""
    """The reason that the row could not be read."""


@dataclass(frozen=True)
class Table:
    """A table that can be iterated repeatedly, for its rows that are not empty."""

    path: Path
    columns: tuple[str, ...]
    read_rows: Callable[[], Iterator[TableRow]]
    keep_bad_rows: bool = False
    name: str = ""
    """The name of the sheet, or the key of the JSON list, that holds the rows."""
    header_line: int = 0
    """The line on which the header starts, or 0 in a format that has no header row."""
    title_count: int = 0
    """The number of rows above the header, which are not read."""

    def __iter__(self) -> Iterator[TableRow]:
        for row in self.read_rows():
            if row.error and not self.keep_bad_rows:
                raise ValueError(f"{self.path}, row {row.line}: {row.error}")
            yield row

    def find_column(self, *names: str) -> str | None:
        """Return the column that has the first of `names` that occurs, ignoring case and spacing."""
        columns = {normalize_column_name(column): column for column in reversed(self.columns)}
        return next((columns[name] for name in map(normalize_column_name, names) if name in columns), None)


def read_table(
    path: str | Path,
    expected: Collection[str] = (),
    keep_bad_rows: bool = False,
    required: Collection[Collection[str]] = (),
) -> Table:
    """Open the one table of a CSV, TSV, JSONL, JSON, Parquet or xlsx file.

    CSV, TSV and xlsx cells are text, as displayed. Hidden rows and columns are read, so that a filter that was left on
    does not change a score. Under a two-row header, the columns below one `expected` name become one column of lists.

    Args:
        path: The file.
        expected: Column names that the caller uses. They identify the header, the sheet and a wrapped JSON list.
        keep_bad_rows: Whether to yield a malformed row with its `error` set, instead of raising.
        required: For each column that the sheet must have, its accepted names.

    Returns:
        The table. A repeated name that is not `expected` is numbered: `unit`, `unit (2)`.

    Raises:
        FileNotFoundError: If `path` is not a file.
        ValueError: If the file is empty, damaged or too large, or several sheets match.
    """
    path = _validate_path(path)
    required_names = [set(map(normalize_column_name, names)) for names in required]
    expected_names = set(map(normalize_column_name, expected)).union(*required_names)
    match path.suffix.lower():
        case ".xlsx":
            table = _read_matching_sheet(path, expected_names, required_names)
        case ".parquet":
            table = _read_parquet(path)
        case ".json" | ".jsonl":
            table = _read_json(path, expected_names)
        case _:
            table = build_table(path, _read_csv(path, expected_names), expected_names)
    if not table.columns:
        raise ValueError(f"{path} is empty.")
    return replace(table, keep_bad_rows=keep_bad_rows)


def read_visible_tables(path: str | Path, on_skip: Callable[[str], None] = warnings.warn) -> list[Table]:
    """Open every table of a file, without hidden sheets, rows and columns.

    Args:
        path: The file, in any format of `read_table`.
        on_skip: Called with a message for visible content that is in no table.

    Returns:
        A table for each visible sheet of a workbook, or each list of records in a JSON object, or else one table.

    Raises:
        FileNotFoundError: If `path` is not a file.
        ValueError: If the file is damaged or too large.
    """
    path = _validate_path(path)
    if path.suffix.lower() == ".xlsx":
        from kbvqa_hf.utils.xlsx import read_sheets

        sheets = read_sheets(path, include_hidden=False, max_bytes=MAX_FILE_BYTES)
        for sheet in sheets:
            if sheet.unevaluated_formulas:
                on_skip(_describe_unevaluated_formula(path, sheet.name, min(sheet.unevaluated_formulas.values())))
        tables = [replace(build_table(path, sheet.rows), name=sheet.name) for sheet in sheets]
    elif path.suffix.lower() == ".json":
        tables = _read_json_tables(path, on_skip)
    else:
        tables = [read_table(path)]
    for table in tables:
        if table.title_count:
            location = f"{path}, sheet {table.name}" if table.name else path
            on_skip(f"{location}: skipped the title above the header in row {table.header_line}.")
    return tables


def build_table(
    path: Path, rows: Sequence[GridRow], expected: Collection[str] = (), header: Header | None = None
) -> Table:
    """Return the table of a grid. `expected` has normalized names. Without `header`, the header is searched for."""
    if not rows:
        return Table(path, (), lambda: iter(()))
    header = header or find_header(rows, expected)
    header_rows = [row.cells for row in rows[header.start : header.end]]
    width = max(map(len, header_rows or [row.cells for row in rows]))
    # Concatenated files and printed pages repeat the header.
    body = [
        GridRow(line, _drop_merged_copies(cells)) for line, cells in rows[header.end :] if cells not in header_rows
    ]
    used_indices = {index for row in body for index, cell in enumerate(row.cells[:width]) if not is_empty(cell)}
    names = {index: header.names.get(index, f"column_{index + 1}") for index in sorted(used_indices | {*header.names})}
    for name, count in Counter(names.values()).items():
        if count > 1 and normalize_column_name(name) in expected:
            raise ValueError(f"{path}, row {rows[header.start].line}: two columns are named {name!r}. Rename one.")

    columns: dict[str, list[int]] = {}
    for index, name in zip(names, number_duplicates(names.values()), strict=True):
        group = header.groups.get(index, "")
        if group and normalize_column_name(name) not in expected:
            lower_name = name.removeprefix(group).strip()
            name = next((part for part in (group, lower_name) if normalize_column_name(part) in expected), name)
        columns.setdefault(name, []).append(index)

    table_rows = []
    for line, cells in body:
        texts = {index: str(cell) for index, cell in enumerate(cells) if not is_empty(cell)}
        if not texts:
            continue
        error = ""
        if max(texts) >= width:
            error = "it has more cells than the header. Quote a cell that holds the separator, or name the column."
        table_rows.append(
            TableRow(line, {name: _get_cell(texts, indices) for name, indices in columns.items()}, error)
        )
    header_line = rows[header.start].line
    return Table(path, tuple(columns), lambda: iter(table_rows), header_line=header_line, title_count=header.start)


def read_text(path: Path) -> str:
    """Return the text of a UTF-8, UTF-16 or UTF-32 file, or raise a ValueError that names the invalid line."""
    data = path.read_bytes()
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f'{path}, line {line}: the text is not UTF-8. Save it as UTF-8 ("CSV UTF-8").') from None


def stream_parquet(path: Path, columns: Sequence[str] | None = None) -> Iterator[dict[str, Any]]:
    """Yield the rows of a Parquet file, decoded in small batches because they may hold images."""
    import pyarrow.parquet as pq

    with pq.ParquetFile(path, pre_buffer=False) as file:
        for group in range(file.num_row_groups):  # A batch would otherwise span groups that were cut for their size.
            for batch in file.iter_batches(batch_size=64, row_groups=[group], columns=columns, use_threads=False):
                yield from batch.to_pylist()


def escape_cell(value: Any) -> Any:
    """Return `value` as a CSV cell. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    if isinstance(value, list | tuple | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return f"'{value}" if isinstance(value, str) and FORMULA.match(value) else value


def unescape_cell(text: str) -> str:
    """Undo `escape_cell` on text. `read_table` applies this to every CSV cell."""
    return text[1:] if text.startswith("'") and FORMULA.match(text) else text


def _validate_path(path: str | Path) -> Path:
    path = Path(path)
    if not path.is_file():
        raise FileNotFoundError(f"{path} is not a file.")
    if path.suffix.lower() not in TABLE_SUFFIXES:
        raise ValueError(f"{path} is not a table that can be read. Save it as one of: {', '.join(TABLE_SUFFIXES)}.")
    if path.suffix.lower() != ".parquet" and path.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"{path} is over {MAX_FILE_BYTES >> 20} MB. Split it, or save it as Parquet.")
    return path


def _drop_merged_copies(cells: Sequence[str | None]) -> Sequence[str | None]:
    """Remove the copies from a row that is one cell merged across the table, or that only continues the row above."""
    if MergedText not in map(type, cells):
        return cells
    originals = [cell for cell in cells if cell and type(cell) is not MergedText]
    if originals and (len(originals) > 1 or any(cell and cell != originals[0] for cell in cells)):
        return cells
    return [None if type(cell) is MergedText else cell for cell in cells]


def _get_cell(texts: dict[int, str], indices: list[int]) -> str | list[str] | None:
    """Return the text at the one index, or the list of texts at several, up to the last that is not empty."""
    if len(indices) == 1:
        return texts.get(indices[0])
    last_index = max(texts.keys() & indices, default=-1)
    return [texts.get(index, "") for index in indices if index <= last_index] or None


def _read_csv(path: Path, expected: set[str]) -> list[GridRow]:
    lines = _LINE.findall(read_text(path))
    csv.field_size_limit(max(csv.field_size_limit(), MAX_FILE_BYTES))  # A cell may hold a base64 image.

    def parse_rows(separator: str, quotechar: str | None = '"') -> Iterator[GridRow]:
        reader = csv.reader(lines, delimiter=separator, quotechar=quotechar, skipinitialspace=True, strict=True)
        line = 1
        try:
            for cells in reader:
                if not all(map(is_empty, cells)):
                    yield GridRow(line, [unescape_cell(cell) for cell in cells])
                line = reader.line_num + 1
        except csv.Error as error:
            raise ValueError(
                f"{path}, row {line}: {error}. A cell that starts with a quotation mark must end with one, "
                "and those inside it must be doubled."
            ) from None

    def rate_separator(separator: str) -> tuple[bool, int]:
        sample: list[GridRow] = []
        with suppress(ValueError):  # Quoting is invalid under the wrong separator.
            sample.extend(islice(parse_rows(separator), HEADER_SEARCH_ROWS))
        if not sample:
            return False, 0
        header = find_header(sample, expected)
        width = len(sample[header.end - 1].cells)
        has_expected_name = any(count_expected_names(row.cells, expected) for row in sample[header.start : header.end])
        body = sample[header.end :]
        regular_count = sum(len(row.cells) == width for row in body)
        is_plausible = width > 1 and (has_expected_name or header.start == 0 or regular_count > len(body) / 2)
        return has_expected_name, 1 + regular_count if is_plausible else 0

    preferred_separators = "\t" if path.suffix.lower() == ".tsv" else ""  # The first wins a tie.
    separator = max(NO_SEPARATOR + preferred_separators + SEPARATORS, key=rate_separator)
    if separator != "\t":
        return list(parse_rows(separator))

    # Spreadsheets and pandas quote TSV cells, but other programs write quotation marks as plain text. If each line is
    # a complete row, then quoting that is invalid or joins lines is of the second kind.
    widths = [line.count("\t") for line in lines if line.strip()]
    max_width = max(widths, default=0)
    if set(dropwhile(lambda width: width < max_width, widths)) != {max_width}:
        return list(parse_rows(separator))
    with suppress(ValueError):
        if len(rows := list(parse_rows(separator))) == len(widths):
            return rows
    return list(parse_rows(separator, quotechar=None))


def _read_matching_sheet(path: Path, expected: set[str], required: list[set[str]]) -> Table:
    from kbvqa_hf.utils.xlsx import read_sheets

    sheets = read_sheets(path, include_hidden=True, max_bytes=MAX_FILE_BYTES)
    if not sheets:
        return build_table(path, [])
    sheet = _select_sheet(path, sheets, expected, required)
    header = find_header(sheet.rows, expected)
    for index, line in sheet.unevaluated_formulas.items():
        if count_expected_names([header.names.get(index), header.groups.get(index)], expected):
            raise ValueError(_describe_unevaluated_formula(path, sheet.name, line))
    if sheet.hidden_row_count:
        warnings.warn(
            f"{path}: {sheet.hidden_row_count} hidden or filtered rows are read too. Delete rows to exclude them.",
            stacklevel=3,
        )
    return replace(build_table(path, sheet.rows, expected, header), name=sheet.name)


def _select_sheet(path: Path, sheets: list[Sheet], expected: set[str], required: list[set[str]]) -> Sheet:
    """Return the sheet that has the `required` columns. A legend, which has few `expected` names, does not match."""
    headers = [find_header(sheet.rows, expected) for sheet in sheets]
    names = [[*header.names.values(), *header.groups.values()] for header in headers]
    indices = [
        index for index in range(len(sheets)) if all(count_expected_names(names[index], group) for group in required)
    ]
    counts = {index: count_expected_names(names[index], expected) for index in indices or range(len(sheets))}
    matches = [sheets[index] for index, count in counts.items() if 2 * count > max(counts.values())]
    if len(matches) > 1:
        sheet_names = ", ".join(sheet.name for sheet in matches)
        raise ValueError(f"{path} has a table on each of the sheets {sheet_names}. Save one sheet a file.")
    return (matches or sheets)[0]


def _describe_unevaluated_formula(path: Path, sheet_name: str, line: int) -> str:
    return (
        f"{path}, sheet {sheet_name}, row {line}: a formula has no saved result. "
        "Open the workbook in a spreadsheet program and save it."
    )


def _parse_json(path: Path) -> list[tuple[int, Any]] | dict[str, Any]:
    """Return the file's one object, or its numbered items or lines. Either suffix is used for JSON and JSON Lines."""
    text = read_text(path)
    try:
        document = json.loads(text)
    except RecursionError:
        raise ValueError(f"{path} is nested too deeply to be a table.") from None
    except json.JSONDecodeError as error:
        is_json_lines = error.msg == "Extra data" or path.suffix.lower() == ".jsonl" or not text.strip()
        if text.lstrip().startswith("[") or not is_json_lines:
            raise ValueError(f"{path} is not valid JSON: {error}.") from None
    else:
        return document if isinstance(document, dict) else list(enumerate(_as_list(document), 1))
    records = []
    for number, line in enumerate(_LINE.findall(text), 1):
        if line.strip():
            try:
                records.append((number, json.loads(line)))
            except json.JSONDecodeError, RecursionError:
                records.append((number, None))
    return records


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _find_record_lists(document: dict[str, Any], max_depth: int = 3) -> dict[tuple[str, ...], list[Any]]:
    """Return the lists of objects in `document` and its nested objects, by their path of keys."""
    lists: dict[tuple[str, ...], list[Any]] = {}
    for key, value in document.items():
        if isinstance(value, list) and value and isinstance(value[0], dict):
            lists[key,] = value
        elif isinstance(value, dict) and max_depth > 1:
            lists |= {(key, *keys): items for keys, items in _find_record_lists(value, max_depth - 1).items()}
    return lists


def _split_json_object(document: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the records of an object of columns, as pandas and `datasets` write it, or of records by key."""
    values = list(document.values())
    if len(values) > 1 and all(isinstance(value, list) and len(value) == len(values[0]) for value in values):
        return [dict(zip(document, cells, strict=True)) for cells in zip(*values, strict=True)]
    if not values or not all(isinstance(value, dict) for value in values):
        return [document]
    if all(map(str.isdigit, values[0])):
        return [{name: column.get(index) for name, column in document.items()} for index in values[0]]
    return [{"key": key} | record for key, record in document.items()]


def _read_json(path: Path, expected: set[str]) -> Table:
    document = _parse_json(path)
    if not isinstance(document, dict):
        return _build_json_table(path, document)
    # One object is a record, such as a question with its list of answers, or else a wrapper: {"data": [...]}.
    lists = _find_record_lists(document)
    counts = {keys: count_expected_names(items[0], expected) for keys, items in lists.items()}
    best_keys = [keys for keys, count in counts.items() if count == max(counts.values())]
    if best_keys and (expected or path.suffix.lower() == ".json"):
        own_count = count_expected_names(document.keys() - {keys[0] for keys in lists}, expected)
        if own_count == 0 or counts[best_keys[0]] > own_count + 1:
            names = [".".join(keys) for keys in best_keys]
            if len(names) > 1:
                raise ValueError(f"{path} has a list of records under each of {', '.join(names)}. Save one a file.")
            return _build_json_table(path, list(enumerate(lists[best_keys[0]], 1)), names[0])
    return _build_json_table(path, [(1, document)])


def _read_json_tables(path: Path, on_skip: Callable[[str], None]) -> list[Table]:
    records = _parse_json(path)
    if not isinstance(records, dict):
        return [_build_json_table(path, records)]
    if not (lists := _find_record_lists(records)):
        return [_build_json_table(path, list(enumerate(_split_json_object(records), 1)))]
    if other_keys := [key for key in records if key not in {keys[0] for keys in lists}]:
        on_skip(f"{path}: skipped the keys that hold no list of records: {', '.join(other_keys[:20])}.")
    return [_build_json_table(path, list(enumerate(items, 1)), ".".join(keys)) for keys, items in lists.items()]


def _build_json_table(path: Path, records: list[tuple[int, Any]], name: str = "") -> Table:
    columns = tuple(dict.fromkeys(key for _, record in records if isinstance(record, dict) for key in record))
    if records and not columns:
        raise ValueError(f"{path} must hold one JSON object a line, or one list of objects.")

    def read_rows() -> Iterator[TableRow]:
        for number, record in records:
            if not isinstance(record, dict):
                yield TableRow(number, dict.fromkeys(columns), "it is not a JSON object on one line.")
            elif cells := {column: cell for column, cell in record.items() if not is_empty(cell)}:
                yield TableRow(number, dict.fromkeys(columns) | cells)

    return Table(path, columns, read_rows, name=name)


def _read_parquet(path: Path) -> Table:
    import pyarrow.parquet as pq

    def read_rows() -> Iterator[TableRow]:
        for number, cells in enumerate(stream_parquet(path), 1):
            if not all(map(is_empty, cells.values())):
                yield TableRow(number, {name: None if is_empty(cell) else cell for name, cell in cells.items()})

    try:
        return Table(path, tuple(pq.read_schema(path).names), read_rows)
    except ValueError as error:
        raise ValueError(f"{path} is not a whole Parquet file: {error}") from None
