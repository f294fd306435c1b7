import json
from pathlib import Path

import pytest

from kbvqa_hf.cli import ablate as ablate_command
from kbvqa_hf.cli.main import main
from kbvqa_hf.data.manifest import open_split
from kbvqa_hf.evaluation.intervals import compute_paired_difference
from kbvqa_hf.experiments.ablation import run
from kbvqa_hf.experiments.ablation.builds import plan_builds
from kbvqa_hf.experiments.ablation.config import Comparison, QuestionSource, Variant, read_ablation
from kbvqa_hf.experiments.ablation.results import VariantResult, compare_variants, format_markdown, plot_table
from kbvqa_hf.experiments.ablation.variants import resolve_variant
from kbvqa_hf.processing.processor import KBVQAProcessor
from kbvqa_hf.utils.tables import read_table
from tests.data.fakes import get_image_name, read_files, save_benchmarks, save_questions

pytest_plugins = ["tests.fake_hub"]

ROOT = Path(__file__).parents[2]
GRID = """
settings: {effort: high}
tables:
  parts:
    variants:
      all:
      no caption: {caption_max_tokens: 0}
      hidden: {show: [objects]}
      shorter: {caption_max_tokens: 2}
  sweep:
    grid: {reader_weight: [0.5, 0.85]}
    baseline: 0.85
"""
TWO_ROWS = "tables: {t: {grid: {effort: [low, high]}}}"


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def run_ablate(tmp_path, output, tiny_flags, tiny_reader):
    def run_command(text, *arguments, flags=tiny_flags):
        (tmp_path / "grid.yaml").write_text(text, encoding="utf-8")
        arguments = [tmp_path / "grid.yaml", "--out", output, "--model", tiny_reader, *flags, *arguments]
        return main(["ablate", "--quiet", *map(str, arguments)])

    return run_command


@pytest.fixture
def record_calls(monkeypatch):
    def patch(owner, name):
        calls, original = [], getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, **kwargs: calls.append(args) or original(*args, **kwargs))
        return calls

    return patch


def read_result_rows(output, table_name):
    return {row["name"]: row for row in json.loads((output / f"{table_name}.json").read_bytes())["rows"]}


def read_answers(path):
    rows = [row.cells for row in read_table(path)]
    return [(row["answer"], round(row["score"] or 0, 5), row["prompt_tokens"]) for row in rows]


def read_row_answers(output, row):
    return read_answers(output / row["files"][0]["predictions"])


def test_ablate_equals_predict_and_computes_everything_once(
    tmp_path, output, run_ablate, record_calls, tiny_flags, tiny_reader
):
    table = save_questions(tmp_path, 3, answers="red")
    describe_calls = record_calls(KBVQAProcessor, "describe")
    load_calls, predict_calls = record_calls(ablate_command, "load_pipeline"), record_calls(run, "predict")
    assert run_ablate(GRID, "--questions", table) == 0
    assert (len(describe_calls), len(load_calls), len(predict_calls)) == (2, 1, 5)  # 0.85 is also the row "all".
    rows = read_result_rows(output, "parts")
    for name, caption_tokens in {"all": 6, "no caption": 0, "shorter": 2}.items():
        arguments = [table, "--out", tmp_path / "live.jsonl", "--model", tiny_reader, "--effort", "high", *tiny_flags]
        assert main(["predict", *map(str, arguments), "--set", f"caption_max_tokens={caption_tokens}"]) == 0
        assert read_row_answers(output, rows[name]) == read_answers(tmp_path / "live.jsonl")
    assert read_row_answers(output, rows["all"]) != read_row_answers(output, rows["hidden"])
    assert all(row["seconds_a_question"] > 0 for row in rows.values())
    assert "reader_weight" in (output / "sweep.svg").read_text(encoding="utf-8")

    assert run_ablate(GRID, "--questions", table, "--table", "parts") == 0
    assert (len(describe_calls), len(predict_calls)) == (2, 5)
    assert read_result_rows(output, "parts") == rows

    first_answer = read_row_answers(output, rows["all"])[0][0]
    save_questions(tmp_path, 3, answers=[json.dumps([first_answer]), "red", "red"])
    assert run_ablate(GRID, "--questions", table, "--table", "sweep") == 0
    assert read_result_rows(output, "sweep")["0.85"]["vqa_score"]["score"]["mean"] == pytest.approx(1 / 3)
    assert len(describe_calls) == 2


def test_ablate_and_predict_build_same_prompts_on_built_dataset(tmp_path, output, run_ablate, tiny_flags, tiny_reader):
    built, flags = str(tmp_path / "built"), ["--dtype", "float32", "--effort", "high"]
    table = save_questions(tmp_path, 2, answers="red")
    assert main(["build", str(table), "--out", built, *tiny_flags, "--set", "guided_captions=2"]) == 0
    grid = "tables: {t: {variants: {stored: , hidden: {guided_captions: 0}}}}"
    assert run_ablate(grid, "--questions", built, flags=flags) == 0
    answers = {name: read_row_answers(output, row) for name, row in read_result_rows(output, "t").items()}
    assert answers["stored"] != answers["hidden"]
    for name, settings in {"stored": [], "hidden": ["--set", "guided_captions=0"]}.items():
        path = tmp_path / f"{name}.jsonl"
        arguments = ["--out", str(path), "--model", tiny_reader, "--captioner", tiny_flags[1], "--detector", "none"]
        assert main(["predict", built, *arguments, *flags, *settings]) == 0
        assert read_answers(path) == answers[name]


def test_ablate_equals_predict_with_vlm_as_only_model(tmp_path, output, run_ablate, tiny_flags, tiny_captioner):
    table, built = save_questions(tmp_path, 2, answers="red"), tmp_path / "built"
    assert main(["build", str(table), "--out", str(built), *tiny_flags]) == 0
    flags = ["--model", tiny_captioner, "--detector", "none", "--no-ocr", "--dtype", "float32"]
    for source in (table, built):
        assert run_ablate(TWO_ROWS, "--questions", source, flags=flags) == 0
        for effort, row in read_result_rows(output, "t").items():
            path = tmp_path / f"{effort}.jsonl"
            assert main(["predict", str(source), "--out", str(path), "--effort", effort, *flags]) == 0
            assert read_row_answers(output, row) == read_answers(path)


def test_ablate_passes_explain_to_predictions(tmp_path, output, run_ablate):
    table = save_questions(tmp_path, 1, answers="red")
    assert run_ablate("tables: {t: {variants: {a: }}}", "--questions", table, "--explain") == 0
    (row,) = read_table(output / read_result_rows(output, "t")["a"]["files"][0]["predictions"])
    assert row.cells["explanation"]


def test_ablate_pools_built_datasets_without_rebuilding(
    tmp_path, output, run_ablate, record_calls, tiny_flags, capsys
):
    source = save_benchmarks(tmp_path / "source", 3)
    for name in ("okvqa", "aokvqa"):
        options = ["--source", str(source), "--out", str(tmp_path / name), "--text-only"]
        assert main(["build", name, *options, *tiny_flags]) == 0
    describe_calls = record_calls(KBVQAProcessor, "describe")
    arguments = ["--questions", tmp_path / "okvqa", tmp_path / "aokvqa", "--limit", 2, "--dtype", "float32"]
    grid = f"""
    settings: {{effort: high, shot_selection: random, shots: 2}}
    tables:
      t:
        variants:
          plain:
          fewer: {{candidates: 2}}
          blind: {{captioner: none}}
          shots: {{examples: '{tmp_path / "okvqa"}'}}
          latent: {{examples: {{name: '{tmp_path / "okvqa"}', limit: 1}}, shot_selection: latent}}
    """
    assert run_ablate(grid, *arguments, flags=[]) == 0
    rows = read_result_rows(output, "t")
    assert (rows["plain"]["vqa_score"]["questions"], rows["plain"]["multiple_choice"]["questions"]) == (4, 2)
    assert list(rows["plain"]["vqa_score"]["by_source"]) == ["okvqa", "aokvqa"]
    assert rows["latent"]["settings"]["examples"]["limit"] == 1
    assert len({tuple(read_row_answers(output, row)) for row in rows.values()}) == 5
    assert describe_calls == []

    assert run_ablate("{multiple_choice: false, tables: {u: {variants: {plain: }}}}", *arguments, flags=[]) == 0
    assert "multiple_choice" not in read_result_rows(output, "u")["plain"]
    assert run_ablate("tables: {v: {grid: {ocr: [off, on]}}}", *arguments, flags=[]) == 1
    assert "For ocr = True, the dataset must be rebuilt" in capsys.readouterr().err


def test_ablate_reads_built_dataset_on_hub(tmp_path, output, run_ablate, record_calls, tiny_flags, fake_hub):
    table = save_questions(tmp_path, 2, answers="red")
    for split in ("train", "validation"):
        assert main(["build", str(table), "--out", str(tmp_path / "built"), "--split", split, *tiny_flags]) == 0
    fake_hub.add_dataset("me/built", tmp_path / "built")
    describe_calls = record_calls(KBVQAProcessor, "describe")
    assert (
        run_ablate(TWO_ROWS, "--questions", "me/built", "--examples", "me/built", "--set", "shot_selection=random")
        == 0
    )
    assert describe_calls == []
    assert read_result_rows(output, "t")["high"]["vqa_score"]["questions"] == 2


def test_ablate_builds_examples_and_reports_failed_image(tmp_path, output, run_ablate):
    source = save_benchmarks(tmp_path / "source", 2)
    next((source / "coco/val2014").iterdir()).write_bytes(b"<html>")
    grid = "{settings: {examples: okvqa, shot_selection: random, effort: high}, tables: {n: {grid: {shots: [1, 2]}}}}"
    assert run_ablate(grid, "--questions", "okvqa", "--source", source) == 3
    (one_shot,), (two_shots,) = (read_row_answers(output, row) for row in read_result_rows(output, "n").values())
    assert one_shot[2] < two_shots[2]
    assert len(list((output / "builds").iterdir())) == 2


def test_ablate_rejects_losing_part_of_table_before_loading(tmp_path, output, run_ablate, record_calls, capsys):
    arguments = ["--questions", save_questions(tmp_path, 3, answers="red")]
    assert run_ablate(TWO_ROWS, *arguments, "--limit", 2) == 0
    assert run_ablate(TWO_ROWS, *arguments) == 0
    load_calls = record_calls(ablate_command, "load_pipeline")

    def assert_rejected(text, message, *flags):
        files = read_files(output)
        assert run_ablate(text, *arguments, *flags) == 1
        assert message in capsys.readouterr().err
        assert read_files(output) == files

    assert_rejected(TWO_ROWS, "1 of the 3 questions", "--limit", 2)
    assert_rejected("tables: {t: {grid: {effort: [low]}}}", "its row 'high'")
    (output / "t.md").write_bytes(b"My conclusions")
    assert_rejected(TWO_ROWS, "the edits to t.md")
    (tmp_path / get_image_name(0)).unlink()
    assert_rejected(TWO_ROWS, "1 of the 3 questions")
    assert load_calls == []
    assert run_ablate(TWO_ROWS, *arguments, "--skip-missing", "--overwrite") == 0
    assert read_result_rows(output, "t")["low"]["vqa_score"]["questions"] == 2


def test_ablate_on_fewer_questions_reuses_and_keeps_larger_build(tmp_path, output, run_ablate, record_calls):
    arguments = ["--questions", save_questions(tmp_path, 3, answers="red"), "--batch-size", 2]
    assert run_ablate(TWO_ROWS, *arguments) == 0
    describe_calls = record_calls(KBVQAProcessor, "describe")
    assert run_ablate("tables: {trial: {variants: {a: }}}", *arguments, "--limit", 2) == 0
    assert describe_calls == []
    assert len(open_split(read_result_rows(output, "t")["low"]["files"][0]["references"])) == 3


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("tables: {t: {grid: {beems: [1]}}}", "table t, row 1: There is no setting `beems`. Did you mean `beams`?"),
        ("tables: {t: {grid: {effort: [max]}}}", "row max: `effort`"),
        ("tables: {t: {grid: {beams: 2}}}", "`beams` is a list"),
        ("tables: {t: {variants: {a: {}, a: {}}}}", "line 1: 'a' appears twice"),
        ("tables: {t: {variants: {a: {}}, baseline: b}}", "`baseline` is one of its rows (a)"),
        ("tables: {a/b: {variants: {a: {}}}}", "file names"),
        ("table: {}", "has no entry `table`"),
        ("tables: [", "line 1"),
        ("{limit: all, tables: {t: {variants: {a: {}}}}}", "`limit` is a whole number"),
        ("tables: {t: {variants: {a: {knowledge: absent}}}}", "absent does not exist"),
    ],
)
def test_ablate_rejects_malformed_file_before_work(tmp_path, output, run_ablate, capsys, text, message):
    assert run_ablate(text, "--questions", save_questions(tmp_path, 1, answers="red")) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert "grid.yaml" in line
    assert not output.exists()


def test_ablate_rejects_unlabeled_questions(tmp_path, run_ablate, capsys):
    assert run_ablate(GRID, "--questions", save_questions(tmp_path, 1)) == 1
    assert "no answers" in capsys.readouterr().err


def test_ablate_rejects_directory_of_unrelated_files(tmp_path, run_ablate, capsys):
    assert run_ablate(GRID, "--questions", save_questions(tmp_path, 1, answers="red"), "--out", tmp_path) == 1
    assert "Choose an empty directory" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "variant_count", "build_count"), [("dissertation", 10, 2), ("few_shot", 22, 2), ("default", 14, 1)]
)
def test_plan_builds_shares_builds_in_shipped_files(name, variant_count, build_count, tiny_reader, monkeypatch):
    monkeypatch.chdir(ROOT)
    ablation = read_ablation(f"benchmarks/ablations/{name}.yaml")
    variants = [
        resolve_variant(Variant({}, variant.settings | {"model": tiny_reader}), ablation.sources[0])
        for comparison in ablation.comparisons
        for variant in comparison.variants
    ]
    assert len(variants) == variant_count
    assert len(set(plan_builds(variants).values())) == build_count


def test_variant_accepts_build_with_extra_fields_unless_retrieval_reads_them(tmp_path, tiny_reader):
    def resolve(**settings):
        return resolve_variant(Variant({}, {"model": tiny_reader, "ocr": False, **settings}), QuestionSource("okvqa"))

    full_config = resolve(ocr=True, guided_captions=3).settings.get_vision_config()
    guided_config = resolve(guided_captions=3, guide="blip").settings.get_vision_config()
    assert resolve().find_unmet_settings(full_config) == []
    assert resolve().settings.get_enabled_fields() == ("caption", "objects")
    assert resolve().find_unmet_settings(guided_config) == ["guide"]
    assert resolve(knowledge=str(tmp_path)).find_unmet_settings(full_config) == ["ocr"]
    assert resolve(guided_captions=4, detector="other").find_unmet_settings(full_config) == [
        "detector",
        "guided_captions",
    ]


def test_compare_variants_pairs_questions_that_every_variant_has():
    def create_result(name, scores, seconds, failed_count=0):
        return VariantResult(QuestionSource(name), "", "", {"vqa_score": scores}, seconds, failed_count)

    old, new = Variant({"variant": "old"}, {}), Variant({"variant": "a|b"}, {})
    results = {
        old: [create_result("x", {"1": 0.0, "2": 1.0, "3": 1.0}, 1.0), create_result("y", {"1": 0.0}, 5.0)],
        new: [create_result("x", {"2": 1.0, "1": 1.0}, 1.0), create_result("y", {"1": 0.0}, None, failed_count=1)],
    }
    table = compare_variants(Comparison("t", (new, old), old), results)
    metric = table.rows[0].metrics["vqa_score"]
    assert metric.difference == compute_paired_difference([1, 1, 0], [0, 1, 0])
    assert metric.by_source == {"x": 1, "y": 0}
    assert [row.seconds for row in table.rows] == [None, 2.0]
    for text in (r"| a\|b", "+33.33", "their image: 1.", "count as wrong: 1."):
        assert text in format_markdown(table)
    assert [label.get_text() for label in plot_table(table).axes[0].get_yticklabels()] == ["a|b", "old"]
