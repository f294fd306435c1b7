"""Tables as plain text, Markdown or LaTeX."""

import re
from collections.abc import Sequence
from typing import Literal

TableStyle = Literal["text", "markdown", "latex"]

_LATEX_ESCAPES = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"} | {
    "<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}",
} | {character: f"\\{character}" for character in "&%$#_{}"}  # fmt: skip


def format_table(rows: Sequence[Sequence[str]], style: TableStyle = "text") -> str:
    r"""Return `rows` as a table whose first row is the header. Cells are escaped for `style`.

    >>> print(format_table([["File", "Score"], ["a|b", "61.2"]], "markdown"))
    | File | Score |
    | ---- | ----- |
    | a\|b | 61.2  |
    """
    cells = [[_escape_cell(" ".join(cell.split()), style) for cell in row] for row in rows]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    if style == "markdown":
        cells.insert(1, ["-" * width for width in widths])
        return "\n".join(f"| {' | '.join(map(str.ljust, row, widths, strict=True))} |" for row in cells)
    aligned_rows = [
        [label.ljust(widths[0]), *map(str.rjust, values, widths[1:], strict=True)] for label, *values in cells
    ]
    if style == "text":
        return "\n".join("  ".join(row).rstrip() for row in aligned_rows)
    header, *body = (" & ".join(row) + r" \\" for row in aligned_rows)
    opening = rf"\begin{{tabular}}{{l{'r' * (len(widths) - 1)}}}"
    return "\n".join([opening, r"\toprule", header, r"\midrule", *body, r"\bottomrule", r"\end{tabular}"])


def _escape_cell(cell: str, style: TableStyle) -> str:
    if style == "latex":
        return cell.translate(str.maketrans(_LATEX_ESCAPES))
    if style == "markdown":  # An underscore inside a word is not emphasis.
        return re.sub(r"[\\|<`*\[]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", cell)
    return cell
