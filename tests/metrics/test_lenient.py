import random

import pytest

from kbvqa_hf.metrics.lenient import is_lenient_match
from kbvqa_hf.normalization import compute_porter_stem, get_english_words

MATCHING_PAIRS = """
biking=bikes; racecar=race car; racecars=race car; teddy-bear=teddy bear; bicylc=bicycle; sunlihjy=sunlight;
grapes and bananas=bananas and grapes; 1,000 feet=1000 feet; Two dogs=2 dog; 70's=70s; 50ft=50 ft;
red bicylce=red bicycle"""
DIFFERENT_PAIRS = """
15 years=14 years; 50 feet=500 feet; car=automobile; texting=chatting; male=female; indoor=outdoor;
horse=house; healthy=unhealthy; texting=testing; paddleboat=paddleboard; austria=australia; new=news; -5=5; 1/2=1-2;
1.5=15; 1 2=12; fourty=fourth; twenty thousand=thousand twenty; 5 feet 2 inches=5 inches 2 feet; a320=a330;
vitamin a=vitamin e; hydroxyzine=hydralazine; кошка=кошма; dog=hot dog; =; =cat"""


@pytest.mark.parametrize(
    ("pairs", "expected"), [(MATCHING_PAIRS, True), (DIFFERENT_PAIRS, False)], ids=["same", "different"]
)
def test_lenient_match_is_symmetric_on_known_pairs(pairs, expected):
    ordered_pairs = [pair.strip().split("=")[::step] for pair in pairs.split(";") for step in (1, -1)]
    assert [pair for pair in ordered_pairs if is_lenient_match(*pair) != expected] == []


def test_lenient_match_rejects_adjacent_dictionary_words():
    words = sorted(word for word in get_english_words() if word.isalpha())
    pairs = [words[index : index + 2] for index in random.Random(0).sample(range(len(words) - 1), 2000)]
    unrelated = [(a, b) for a, b in pairs if {a, compute_porter_stem(a)}.isdisjoint({b, compute_porter_stem(b)})]
    assert len(unrelated) > 500
    assert [pair for pair in unrelated if is_lenient_match(*pair)] == []


def test_lenient_match_rejects_different_numbers():
    numbers = random.Random(0).sample(range(100_000), 500)
    assert not any(is_lenient_match(f"{number} kilometers", f"{number + 1} kilometers") for number in numbers)
