import pytest

from kbvqa_hf.normalization import normalize_answer, normalize_strict_answer, stem_answer


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("  The Black\tCat.\n", "black cat"),
        ("t-shirt", "t shirt"),
        ("t-shirt - red", "tshirt red"),
        ("1,000 t-shirts", "1000 tshirts"),
        ("3.5 U.S. pints", "3.5 us pints"),
        ("None", "0"),
        ("ten or eleven", "10 or eleven"),
        ("dont", "don't"),
        ("wouldnt've", "wouldn't've"),
        ("its shell were well", "its shell were well"),
        ("12:30", "12:30"),
        ("a", ""),
    ],
)
def test_normalize_answer_follows_the_vqa_script(answer, expected):
    assert normalize_answer(answer) == expected


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("Riding Horses.", "ride horse"),
        ("swimming and skiing", "swim and ski"),
        ("flying", "fly"),
        ("berries in boxes", "berry in box"),
        ("ties", "tie"),
        ("15 years", "15 years"),
        ("glass bus gas spring baked", "glass bus gas spring baked"),
        ("", ""),
    ],
)
def test_stem_answer_drops_plurals_and_ing(answer, expected):
    assert stem_answer(answer) == expected


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("The Black Cat.", "black cat"),
        ("an apple", "Apple!"),
        ("two", "2"),
        ("1,200.50", "1200.50"),
        ("\N{MINUS SIGN}5", "-5"),
        (".5", "0.5"),
        ("1 - 2", "1\N{EN DASH}2"),
        ("50ft", "50 ft."),
        ("H-10", "h10"),
        ("t-shirt", "T shirt"),
        ("U.S.", "us"),
        ("don't", "dont"),
        ('"5"', "5"),
        ("7.09.", "7.09"),
        ("STRASSE", "Straße"),
    ],
)
def test_normalize_strict_answer_ignores_spelling_variants(first, second):
    assert normalize_strict_answer(first) == normalize_strict_answer(second)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("-5", "5"),
        ("-$5", "$5"),
        ("at -5 C", "at 5 C"),
        ("1,5", "15"),
        ("0,125", "0125"),
        ("3.5", "35"),
        (".5", "5"),
        ("1/2", "1-2"),
        ("1/2", "1 2"),
        ("<5", ">5"),
        ("5%", "5"),
        ("5'", '5"'),
        ("c++", "c"),
        ("c#", "c"),
        ("A-", "A"),
        ("A41", "41"),
        ("vitamin a", "vitamin"),
        ("a", "the"),
        ("none", "0"),
    ],
)
def test_normalize_strict_answer_keeps_signs_and_number_formats(first, second):
    assert normalize_strict_answer(first) != normalize_strict_answer(second)
