import itertools
from statistics import fmean

import numpy as np
import pytest

from kbvqa_hf.metrics.protocols import PROTOCOLS, compute_answer_ranks, compute_choice_scores, compute_vqa_scores


def compute_score(prediction, references, protocol="standard", **options):
    return compute_vqa_scores([prediction], [references], protocol, **options)[0]


@pytest.mark.parametrize("match_count", range(11))
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_score_follows_its_definition(protocol, match_count):
    references = ["cat"] * match_count + ["dog"] * (10 - match_count)
    subsets = itertools.combinations(references, 9) if protocol in ("official", "lmms-eval") else [references]
    assert compute_score("cat", references, protocol) == pytest.approx(
        fmean(min(subset.count("cat") / 3, 1) for subset in subsets)
    )


@pytest.mark.parametrize(
    ("prediction", "references", "accepted_by"),
    [
        ("Black.", ["black"] * 10, {"standard", "strict", "lmms-eval", "squad", "lenient"}),
        ("Black.", ["black"] * 9 + ["grey"], {"standard", "strict", "lmms-eval", "official", "squad", "lenient"}),
        ("two", ["2"] * 9 + ["3"], {"standard", "strict", "lmms-eval", "official", "lenient"}),
        ("t-shirt", ["tshirt"] * 9 + ["top"], {"squad", "lenient"}),
        ("Jo\u2019s cafe\u0301 \uff12", ["jo's caf\xe9 2"] * 10, {"standard", "strict", "lenient"}),
        ("-5", ["5"] * 9 + ["6"], {"standard", "lmms-eval", "official", "squad"}),
        (None, ["a"] * 9 + ["b"], set()),
        ("", ["a"] * 9 + ["b"], {"lmms-eval", "official", "squad"}),
        ("the", ["a"] * 9 + ["b"], {"lmms-eval", "official", "squad"}),
        ("a", ["a"] * 9 + ["b"], set(PROTOCOLS)),
    ],
)
def test_protocols_disagree_where_their_scripts_do(prediction, references, accepted_by):
    assert {name for name in PROTOCOLS if compute_score(prediction, references, name)} == accepted_by


@pytest.mark.parametrize("protocol", ["standard", "strict", "lenient"])
def test_adaptive_protocols_need_one_match_among_few_references(protocol):
    assert compute_score("cat", ["cat"], protocol) == compute_score("cat", ["kitten", "cat"], protocol) == 1
    assert (
        compute_score("dog", ["cat"], protocol)
        == compute_score("", [""], protocol)
        == compute_score(" .", ["", "a"], protocol)
        == 0
    )


def test_stem_option_matches_stemmed_references():
    assert [compute_score("racing", ["race"] * 10, "official", stem=stem) for stem in (False, True)] == [0, 1]


@pytest.mark.parametrize(
    ("predictions", "references", "message"),
    [
        (["a", {"text": "b"}], [["a"], ["b"]], r"predictions\[1\] is \{'text'"),
        (["a", 7], [["a"], ["7"]], r"predictions\[1\] is 7"),
        (["a", "b"], [["a"], "b"], r"references\[1\] is 'b'"),
        (["a", "b"], [["a"], []], r"references\[1\] is \[\]"),
        (["a", "b"], [["a"], ["b", None]], r"references\[1\]\[1\] is None"),
        (["a", "b"], [["a"]], "2 predictions and 1 references: row 1"),
        ("ab", [["a"], ["b"]], "predictions is 'ab'"),
    ],
)
def test_vqa_scores_name_the_invalid_row(predictions, references, message):
    with pytest.raises(ValueError, match=message):
        compute_vqa_scores(predictions, references)


def test_vqa_scores_accept_arrays_and_tuples():
    assert compute_vqa_scores(np.array(["cat", "cat"]), (np.array(["cat"]), ("dog",))) == [1, 0]


def test_answer_ranks_are_equal_for_equal_frequencies():
    references = ["cat"] * 5 + ["dog", "Dog", "fox", "fox", "owl"]
    assert compute_answer_ranks(["cat", "dog", "fox", "owl", "yak"], [references] * 5) == [3, 2, 2, 1, 0]


def test_choice_scores_compare_text_and_reject_indices():
    assert compute_choice_scores(["cab", "Bus"], ["cab", "bus"]) == [1, 0]
    with pytest.raises(ValueError, match=r"references\[0\] is 2"):
        compute_choice_scores(["2"], [2])
