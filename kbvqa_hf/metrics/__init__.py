"""The metrics that `evaluate.load` finds, one module each, and the plain scoring functions that they call."""

from pathlib import Path

METRICS = ("vqa_score", "vqa_exact_match", "vqa_multiple_choice", "vqa_answer_rank", "vqa_judge", "infoseek")


def metric_path(name: str) -> str:
    """Return the path of an installed metric, for `evaluate.load`.

    Args:
        name: One of `METRICS`.

    Raises:
        ValueError: If there is no such metric.
    """
    if name not in METRICS:
        raise ValueError(f"There is no metric {name!r}. Choose from {', '.join(METRICS)}.")
    return str(Path(__file__).with_name(f"{name}.py"))
