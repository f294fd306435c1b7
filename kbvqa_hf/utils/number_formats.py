"""Spreadsheet number formats (ECMA-376, part 1, 18.8.31), rendered as in an English locale."""

import operator
import re
from collections.abc import Sequence
from datetime import datetime, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal
from fractions import Fraction
from functools import lru_cache

EPOCH = datetime(1899, 12, 30)
MONTH_NAMES = (
    "January", "February", "March", "April", "May", "June", "July", "August", "September", "October", "November",
    "December",
)  # fmt: skip
DAY_NAMES = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")

_TOKEN = re.compile(r'"[^"]*"|[\\_*].|\[[^\]]*\]|general|am/pm|a/p|e[+-]|y+|m+|d+|h+|s+|(?<=s)\.0+|.', re.I | re.S)
_DATE_TOKEN = re.compile(r"y+|m+|d+|h+|s+|\[(?:h+|m+|s+)\]", re.I)
_CONDITION = re.compile(r"\[(<=|>=|<>|<|>|=)(-?\d+(?:\.\d+)?)\]")
_COMPARISONS = {
    "<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge, "=": operator.eq, "<>": operator.ne,
}  # fmt: skip
_PLACEHOLDERS = frozenset("0#?")
_ROUNDING = Context(prec=400, rounding=ROUND_HALF_UP)  # The largest float has 309 digits.

type Tokens = Sequence[str]


def format_value(value: str | int | float, code: str, epoch: datetime = EPOCH) -> str:
    """Return the text that a spreadsheet displays for `value`, without padding.

    `General` keeps every digit of an integer, where a narrow column would show `4.00638E+12`.

    Args:
        value: A cell's stored value. A date or time is a number of days since `epoch`.
        code: The cell's number format.
        epoch: The workbook's day zero.

    Returns:
        The displayed text, which is empty under a format such as `;;;`.

    >>> format_value(742, "00000"), format_value(-1250, '"€"#,##0.00'), format_value(45356, "d mmm yyyy")
    ('00742', '-€1,250.00', '5 Mar 2024')
    """
    sections = _parse_sections(code)
    if isinstance(value, str):
        if len(sections) < 4 and "@" not in sections[-1]:
            return value
        return "".join(value if token == "@" else _render_literal(token) for token in sections[-1]).strip()
    number = Decimal(value if isinstance(value, int) or value.is_integer() else f"{value:.15g}")
    tokens, shows_sign = _select_section(sections, number)
    if any(map(_DATE_TOKEN.fullmatch, tokens)):
        try:
            text = _render_date(value, tokens, epoch)
        except OverflowError:
            text = f"{number:f}"
    else:
        text = _render_number(abs(number), tokens).strip()
        if number < 0 and shows_sign and re.search(r"[1-9]", text):
            text = f"-{text}"
    return " ".join(text.split())


@lru_cache(maxsize=1024)
def _parse_sections(code: str) -> list[list[str]]:
    sections: list[list[str]] = [[]]
    for token in _TOKEN.findall(code or "General"):
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    return sections


def _select_section(sections: Sequence[Tokens], number: Decimal) -> tuple[Tokens, bool]:
    """Return the section for `number`, and whether a negative number still needs its minus sign."""
    sections = [section for section in sections[:3] if "@" not in section] or [["General"]]
    conditions = [next(filter(None, map(_CONDITION.fullmatch, section)), None) for section in sections]
    if any(conditions):
        for section, condition in zip(sections, conditions, strict=True):
            if not condition or _COMPARISONS[condition[1]](number, Decimal(condition[2])):
                return section, not {"-", "\\-", "(", "\\("}.intersection(section)
        return ["General"], True
    if number < 0 and len(sections) > 1:
        return sections[1], False
    return sections[2 if number == 0 and len(sections) > 2 else 0], True


def _render_literal(token: str) -> str:
    if token.startswith("[$"):  # A currency symbol and a locale: [$€-407].
        return token[2:-1].partition("-")[0]
    if token.startswith(("[", "_", "*")):  # A color, a condition, or padding.
        return ""
    return token[1:-1] if token.startswith('"') else token.removeprefix("\\")


def _render_number(number: Decimal, tokens: Tokens) -> str:
    """Render a number that is not negative."""
    if _PLACEHOLDERS.isdisjoint(tokens) or "general" in map(str.lower, tokens):
        return "".join(f"{number:f}" if token.lower() == "general" else _render_literal(token) for token in tokens)
    number *= 100 ** tokens.count("%")
    for index, token in enumerate(tokens):
        if token.lower() in ("e+", "e-"):
            return _render_scientific(number, tokens[:index], token, tokens[index + 1 :])
        if token == "/" and index > 0 and tokens[index - 1] in ("?", "#"):
            return _render_fraction(number, tokens[:index], tokens[index + 1 :])
    return _render_decimal(number, tokens)


def _render_decimal(number: Decimal, tokens: Tokens) -> str:
    pattern = "".join(token if token in "0#?.," else " " for token in tokens)
    for commas in re.findall(r"(?<=[0#?]),+(?![0#?,])", pattern):  # Each comma after the digits divides by 1,000.
        number /= 1000 ** len(commas)
    integer_pattern, point, decimal_pattern = pattern.partition(".")
    decimal_indices = [index for index in range(len(integer_pattern), len(pattern)) if pattern[index] in _PLACEHOLDERS]
    integer_indices = [index for index, symbol in enumerate(integer_pattern) if symbol in _PLACEHOLDERS]
    rounded = _ROUNDING.quantize(number, Decimal(10) ** -len(decimal_indices))
    integer, _, decimals = f"{rounded:f}".partition(".")
    integer = integer.lstrip("0").rjust(integer_pattern.count("0"), "0")
    decimals = decimals.rstrip("0").ljust(decimal_pattern.count("0"), "0")

    parts = ["" if token in "0#?," else _render_literal(token) for token in tokens]
    for index, digit in zip(decimal_indices, decimals, strict=False):
        parts[index] = digit
    if re.search(r"[0#?],[0#?]", integer_pattern):
        integer = re.sub(r"(?<=\d)(?=(?:\d{3})+$)", ",", integer)
    else:  # Literals may separate the digits, as in 000-0000. The first placeholder takes all that remain.
        for index in reversed(integer_indices[1:]):
            integer, parts[index] = integer[:-1], integer[-1:]
    first_index = integer_indices[0] if integer_indices else len(integer_pattern)
    if point and not decimals and decimal_indices:
        parts[len(integer_pattern)] = ""
    parts.insert(first_index, integer)
    return "".join(parts)


def _render_scientific(number: Decimal, mantissa_tokens: Tokens, marker: str, exponent_tokens: Tokens) -> str:
    integer_pattern, _, decimal_pattern = "".join(token for token in mantissa_tokens if token in "0#?.").partition(".")
    step = max(len(integer_pattern), 1)  # ##0.0E+0 is engineering notation.
    exponent = number.adjusted() // step * step if number else 0
    if _ROUNDING.quantize(number.scaleb(-exponent), Decimal(10) ** -len(decimal_pattern)) >= 10**step:
        exponent += step
    sign = "-" if exponent < 0 else marker[1].replace("-", "")
    mantissa = _render_decimal(number.scaleb(-exponent), mantissa_tokens)
    return f"{mantissa}{marker[0]}{sign}{_render_decimal(Decimal(abs(exponent)), exponent_tokens)}"


def _render_fraction(number: Decimal, left_tokens: Tokens, right_tokens: Tokens) -> str:
    left, right = list(left_tokens), list(right_tokens)
    while left and left[-1] in _PLACEHOLDERS:
        left.pop()
    denominator_pattern = ""
    while right and right[0] in "0123456789#?":
        denominator_pattern += right.pop(0)
    if denominator_pattern.isdigit() and int(denominator_pattern):
        denominator = int(denominator_pattern)
    else:
        denominator = Fraction(number).limit_denominator(max(10 ** len(denominator_pattern) - 1, 1)).denominator
    numerator = int(_ROUNDING.to_integral_value(number * denominator))
    suffix = "".join(map(_render_literal, right))
    if _PLACEHOLDERS.isdisjoint(left):
        return f"{''.join(map(_render_literal, left))}{numerator}/{denominator}{suffix}"
    integer, numerator = divmod(numerator, denominator)
    if not numerator:
        return _render_decimal(Decimal(integer), ["0" if token in _PLACEHOLDERS else token for token in left]) + suffix
    return f"{_render_decimal(Decimal(integer), left)}{numerator}/{denominator}{suffix}"


def _render_date(days: float, tokens: Tokens, epoch: datetime) -> str:
    codes = [token.lower() for token in tokens]
    decimal_count = next((len(code) - 1 for code in codes if code.startswith(".0")), 0)
    seconds = round(days * 86_400, decimal_count)
    has_leap_day_offset = epoch == EPOCH and days < 60  # Spreadsheets count 29 February 1900, which did not exist.
    moment = epoch + timedelta(days=int(has_leap_day_offset), seconds=seconds)
    hour = (moment.hour % 12 or 12) if {"am/pm", "a/p"}.intersection(codes) else moment.hour
    numbers = {"d": moment.day, "h": hour, "m": moment.month, "s": moment.second}
    # Each date token's first letter, so that `m` can be read as minutes after hours and before seconds.
    units = "".join(code.lstrip("[")[0] if _DATE_TOKEN.fullmatch(code) else " " for code in codes)
    parts = []
    for index, (token, code, unit) in enumerate(zip(tokens, codes, units, strict=True)):
        if code in ("am/pm", "a/p"):
            parts.append(token.split("/")[moment.hour >= 12])
        elif code.startswith(".0"):
            parts.append(f".{moment.microsecond:06d}"[: len(code)])
        elif unit == " ":
            parts.append(_render_literal(token))
        elif code.startswith("["):
            parts.append(f"{int(seconds // {'h': 3600, 'm': 60, 's': 1}[unit]):0{len(code) - 2}d}")
        elif unit == "y":
            parts.append(str(moment.year)[-2 if len(code) <= 2 else 0 :])
        elif unit in "md" and len(code) > 2:
            name = MONTH_NAMES[moment.month - 1] if unit == "m" else DAY_NAMES[moment.weekday()]
            parts.append(name[: {3: 3, 5: 1}.get(len(code))])
        elif unit == "m" and (units[:index].rstrip().endswith("h") or units[index + 1 :].lstrip().startswith("s")):
            parts.append(f"{moment.minute:0{len(code)}d}")
        else:
            parts.append(f"{numbers[unit]:0{min(len(code), 2)}d}")
    return "".join(parts)
