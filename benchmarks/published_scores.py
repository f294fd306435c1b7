"""Check that the metrics reproduce the scores of published predictions, and the official VQA script's output.

python benchmarks/published_scores.py DATA_DIRECTORY

DATA_DIRECTORY holds the official files in okvqa/ and aokvqa/, and in published/:
- the predictions named below, each as NAME.json in the VQA results format;
- official_scores_by_question.json: {NAME: {question id: the official script's score}};
- official_normalised_answers.json: {answer: the script's normal form}, for each raw answer or choice that changes.
"""

import argparse
import json
import math
import sys
from collections.abc import Iterator
from pathlib import Path

from kbvqa_hf.data.benchmarks import BENCHMARKS, read_benchmark
from kbvqa_hf.evaluation.scoring import EvaluationResult, score_predictions
from kbvqa_hf.normalization import normalize_answer, stem_answer

COLUMNS = ("standard", "exact match", "lmms-eval", "squad", "official", "official --stem", "aokvqa", "lenient")
EXPECTED = {
    "okvqa_val_pica_gpt3": (49.43, 54.14, 48.48, 49.39, 48.03),
    "okvqa_val_xenos_llama1_blip": (58.77, 63.58, 57.81, 58.69, 50.36),
    "okvqa_val_xenos_llama1_mcan": (60.01, 65.08, 59.00, 60.02, 51.51),
    "okvqa_val_xenos_llama2_blip": (59.76, 64.59, 58.79, 59.70, 51.09),
    "okvqa_val_xenos_llama2_mcan": (61.16, 66.17, 60.16, 61.16, 52.37),
    "aokvqa_val_xenos_llama1_blip": (54.76, 64.98, 52.98, 54.38),
    "aokvqa_val_xenos_llama1_mcan": (57.41, 66.99, 55.59, 57.41),
    "aokvqa_val_xenos_llama2_blip": (58.02, 68.47, 56.17, 57.12),
    "aokvqa_val_xenos_llama2_mcan": (58.60, 68.47, 56.78, 58.60, None, None, 60.93),
}
"""In percent, in the order of COLUMNS. The remaining columns have no published value, and are only printed."""
EASY_AOKVQA_QUESTION_COUNT = 1075
MIN_STEMMING_AGREEMENT = 0.96


def score_published_file(data_directory: Path, name: str, column: str) -> EvaluationResult:
    protocol = "standard" if column == "exact match" else column.split()[0]
    predictions, references = data_directory / "published" / f"{name}.json", data_directory / name.split("_")[0]
    return score_predictions(predictions, references, protocol, stem=column.endswith("--stem"))


def check_scores(data_directory: Path) -> Iterator[str]:
    print("| Predictions |", " | ".join(COLUMNS), "|")
    for name, percentages in EXPECTED.items():
        expected, cells = dict(zip(COLUMNS, percentages, strict=False)), []
        for column in COLUMNS:
            if column.startswith("official" if name.startswith("aokvqa") else "aokvqa"):
                cells.append("")
                continue
            metric = "exact_match" if column == "exact match" else "vqa_score"
            summary = score_published_file(data_directory, name, column).metrics[metric]
            cells.append(f"{100 * summary.score.mean:.2f}")
            if expected.get(column) not in (None, float(cells[-1])):
                yield f"{name}, {column}: {cells[-1]}, not {expected[column]}"
            if column == "aokvqa" and summary.question_count != EASY_AOKVQA_QUESTION_COUNT:
                yield f"{name}, {column}: {summary.question_count} questions, not {EASY_AOKVQA_QUESTION_COUNT}"
        print(f"| {name} |", " | ".join(cells), "|", flush=True)


def check_question_scores(data_directory: Path) -> Iterator[str]:
    official = json.loads((data_directory / "published" / "official_scores_by_question.json").read_bytes())
    for name, expected in official.items():
        actual = score_published_file(data_directory, name, "official").scores["vqa_score"]
        for key in actual.keys() | expected.keys():
            if not math.isclose(actual.get(key, math.nan), expected.get(key, math.nan), abs_tol=1e-4):
                yield f"{name}, question {key}: {actual.get(key)}, not {expected.get(key)}"
    print(f"Compared {sum(map(len, official.values())):,} scores with the official script's.")


def check_normalization(data_directory: Path) -> Iterator[str]:
    expected_forms = json.loads((data_directory / "published" / "official_normalised_answers.json").read_bytes())
    texts = set(expected_forms)
    for name, benchmark in BENCHMARKS.items():
        for split in benchmark.files:
            for row in read_benchmark(name, data_directory / name, split):
                if row["answers"]:  # The file does not cover A-OKVQA's test split.
                    texts.update(row["answers"], row.get("choices", []))
    for text in sorted(texts):
        if normalize_answer(text) != expected_forms.get(text, text):
            yield f"{text!r} becomes {normalize_answer(text)!r}, not {expected_forms.get(text, text)!r}"
    print(f"Compared {len(texts):,} normal forms with the official script's.")


def check_stemming(data_directory: Path) -> Iterator[str]:
    rows = read_benchmark("okvqa", data_directory / "okvqa")
    pairs = [pair for row in rows for pair in zip(row["answers"], row["stemmed_answers"], strict=True)]
    agreement = sum(stem_answer(raw_answer) == stemmed for raw_answer, stemmed in pairs) / len(pairs)
    print(f"Stemming turns {agreement:.2%} of OK-VQA's {len(pairs):,} raw val answers into their official form.")
    if agreement < MIN_STEMMING_AGREEMENT:
        yield f"Stemming agrees with OK-VQA's on under {MIN_STEMMING_AGREEMENT:.0%}."


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data_directory", type=Path)
    data_directory = parser.parse_args().data_directory
    checks = (check_scores, check_question_scores, check_normalization, check_stemming)
    failures = [failure for check in checks for failure in check(data_directory)]
    print(*failures[:50], f"{len(failures):,} differences.", sep="\n")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
