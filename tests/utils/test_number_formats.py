from datetime import datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kbvqa_hf.utils.number_formats import format_value

CASES = [
    (4006381333931, "General", "4006381333931"),
    (0.1 + 0.2, "General", "0.3"),
    (-1e-7, "General", "-0.0000001"),
    (3.0, "General", "3"),
    (742, "@", "742"),
    (2.5, 'General" kg"', "2.5 kg"),
    (742, "00000", "00742"),
    (742, '"VS-"0000', "VS-0742"),
    (5551234, "000-0000", "555-1234"),
    (2125551234, r"[<=9999999]###\-####;\(###\)\ ###\-####", "(212) 555-1234"),
    (5551234, r"[<=9999999]###\-####;\(###\)\ ###\-####", "555-1234"),
    (0.15, "0%", "15%"),
    (0.0725, "0.0%", "7.3%"),
    (2.675, "0.00", "2.68"),
    (2.5, "0", "3"),
    (-0.001, "0.00", "0.00"),
    (0.5, "#.##", ".5"),
    (1.5, "0.0##", "1.5"),
    (12.5, '"€"0.00', "€12.50"),
    (-12.5, '"€"0.00', "-€12.50"),
    (1250, r"#,##0.00\ [$€-407]", "1,250.00 €"),
    (2, '0 "kg"', "2 kg"),
    (2, r"0\ \m", "2 m"),
    (1234567, '0.0,,"M"', "1.2M"),
    (1234567, "#,##0,", "1,235"),
    (-1250, "#,##0_);[Red](#,##0)", "(1,250)"),
    (0, r'_(* #,##0.00_);_(* \(#,##0.00\);_(* "-"??_);_(@_)', "-"),
    (1, '"yes";;"no"', "yes"),
    (0, '"yes";;"no"', "no"),
    (7, ";;;", ""),
    ("secret", ";;;", ""),
    ("vase", "0.00", "vase"),
    ("vase", '"item "@', "item vase"),
    (12345, "0.00E+00", "1.23E+04"),
    (0.00012, "0.0E+00", "1.2E-04"),
    (99999, "0.00E+00", "1.00E+05"),
    (12345, "##0.0E+0", "12.3E+3"),
    (0.5, "# ?/?", "1/2"),
    (2.75, "# ??/??", "2 3/4"),
    (2, "# ?/?", "2"),
    (1.5, "?/8", "12/8"),
    (45356, "dd/mm/yyyy", "05/03/2024"),
    (45356, "dddd, mmmm d, yy", "Tuesday, March 5, 24"),
    (45356, "[$-409]mmm-yy;@", "Mar-24"),
    (45356.6, "yyyy-mm-dd hh:mm:ss", "2024-03-05 14:24:00"),
    (0.6, "h:mm AM/PM", "2:24 PM"),
    (1.5, "[h]:mm", "36:00"),
    (75.5 / 86400, "mm:ss.0", "01:15.5"),
]


@pytest.mark.parametrize(("value", "code", "expected"), CASES)
def test_format_value_matches_a_spreadsheet(value, code, expected):
    assert format_value(value, code) == expected


def test_format_value_counts_days_from_the_epoch():
    assert format_value(1, "yyyy-mm-dd") == "1900-01-01"
    assert format_value(1, "yyyy-mm-dd", datetime(1904, 1, 1)) == "1904-01-02"


@settings(derandomize=True, database=None, deadline=None, max_examples=500)
@given(st.floats(allow_nan=False, allow_infinity=False), st.text('0#?.,%/E+-;@"\\[]<=1hmsdy ', max_size=12))
def test_format_value_accepts_any_number_and_code(value, code):
    assert isinstance(format_value(value, code), str)
