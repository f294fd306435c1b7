from kbvqa_hf.evaluation.plots import bin_scores, compute_calibration_error

CONFIDENCES = [0.25] * 20 + [0.75] * 20
SCORES = [0, 0, 0, 1] * 10


def test_bin_scores_makes_bins_of_equal_size():
    bins = [(bin.center, bin.score.mean, bin.question_count) for bin in bin_scores(CONFIDENCES, SCORES)]
    assert bins == [(0.25, 0.25, 20), (0.75, 0.25, 20)]


def test_calibration_error_measures_overconfidence():
    assert compute_calibration_error(CONFIDENCES, SCORES) == 0.25
