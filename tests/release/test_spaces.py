import ast
import shutil
from pathlib import Path

import pytest
from huggingface_hub import ModelCard, SpaceCard, snapshot_download
from packaging.requirements import Requirement

from kbvqa_hf import pipeline
from kbvqa_hf.data.manifest import open_split
from kbvqa_hf.metrics import METRICS
from kbvqa_hf.release.spaces import PACKAGE_DIRECTORY, flatten_sources
from tests.mock_server import MockServer
from tests.release.helpers import run_python, run_release, update_json


def get_requirement_names(repository):
    return [Requirement(line).name for line in repository.files["requirements.txt"].decode().split()]


def test_all_includes_the_shipped_checkpoint_and_package_data(capsys):
    assert run_release("--all", "--dry-run", "--out", "out") == 0
    assert "is stated" not in capsys.readouterr().out
    assert ModelCard.load("out/models/me/kbvqa/README.md").data.eval_results
    assert {path.name for path in Path("out/spaces/me").glob("[!.]*")} == {*METRICS, "kbvqa-demo"}
    package_copy = Path("out/spaces/me/kbvqa-demo/kbvqa_hf")
    for directory in ("checkpoint", "templates"):
        expected_names = {path.name for path in (PACKAGE_DIRECTORY / directory).iterdir()}
        assert {path.name for path in (package_copy / directory).iterdir()} == expected_names
    assert not list(package_copy.rglob("*.pyc"))


@pytest.mark.parametrize("name", METRICS)
def test_metric_sources_are_standalone_python_3_11(name):
    for source in flatten_sources(f"metrics.{name}").values():
        for node in ast.walk(ast.parse(source, feature_version=(3, 11))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert "kbvqa_hf" not in ast.unparse(node)


def test_metrics_load_by_id_without_the_package_or_torch(fake_hub, tmp_path):
    assert run_release("--metrics") == 0
    repository = fake_hub.repos["space", "me/vqa_score"]
    assert repository.sdk == "static"
    assert 'evaluate.load("me/vqa_score")' in repository.files["README.md"].decode()
    assert get_requirement_names(repository) == [
        "datasets",
        "evaluate",
        "pyspellchecker",
        "rapidfuzz",
        "snowballstemmer",
    ]
    with MockServer("1") as server:
        code = f"""
import json, sys
from importlib.machinery import BuiltinImporter, FrozenImporter, PathFinder
class RestrictedFinder(PathFinder):
    def find_spec(name, *args):
        return None if name in ("kbvqa_hf", "torch", "transformers") else PathFinder.find_spec(name, *args)
sys.meta_path[:] = [BuiltinImporter, FrozenImporter, RestrictedFinder]
import evaluate
metrics = {{name: evaluate.load(f"me/{{name}}") for name in {METRICS}}}
rows = dict(predictions=["Riding horses", "dog"], references=[["ride horse"] * 3, ["cat"] * 3])
print(json.dumps([
    metrics["vqa_score"].compute(**rows, protocol="lenient"),
    metrics["vqa_exact_match"].compute(**rows, stem=True),
    metrics["vqa_answer_rank"].compute(**rows),
    metrics["vqa_multiple_choice"].compute(predictions=["a"], references=["a"]),
    metrics["vqa_judge"].compute(**rows, questions=["Why?"] * 2, model="judge", url="{server.url}", cache=False),
]))
"""
        results = run_python(code, tmp_path)
    assert results == [
        {"vqa_score": 0.5, "protocol": "lenient"},
        {"vqa_exact_match": 0.5, "protocol": "standard"},
        {"vqa_answer_rank": 0},
        {"vqa_multiple_choice": 1},
        {"vqa_judge": 1, "vqa_judge_exact_match": 1, "unreadable": 0},
    ]


def test_demo_package_loads_released_model_by_id(
    fake_hub, checkpoint, dataset, tiny_reader, tiny_components, tmp_path
):
    local_checkpoint = shutil.copytree(checkpoint, tmp_path / "local")
    update_json(local_checkpoint / "adapter_config.json", base_model_name_or_path=tiny_reader)
    inputs = str(next(tmp_path.glob("*/0.png"))), "What is this?"
    local_pipeline = pipeline("kb-vqa", model=str(local_checkpoint), **tiny_components)
    expected_answers = local_pipeline(*inputs, effort="high", top_k=3)

    fake_hub.paid_plan = True
    fake_hub.add_model("them/base", tiny_reader)
    fake_hub.add_model("them/captioner", tiny_components["captioner"])
    update_json(checkpoint / "adapter_config.json", base_model_name_or_path="them/base")
    settings = {name: value for name, value in tiny_components.items() if name != "dtype"}
    update_json(checkpoint / "processor_config.json", **settings | {"captioner": "them/captioner"})
    assert run_release("--model", checkpoint, "--dataset", dataset, "--demo") == 0

    demo = fake_hub.repos["space", "me/kbvqa-demo"]
    assert demo.sdk == "gradio"
    assert SpaceCard(demo.files["README.md"].decode()).data.app_file == "app.py"
    assert b"'--model', 'me/reader'" in demo.files["app.py"]
    assert {"torch", "gradio"} <= set(get_requirement_names(demo))
    assert not {"kbvqa-hf", "ultralytics"} & set(get_requirement_names(demo))
    space_directory = snapshot_download("me/kbvqa-demo", repo_type="space", local_dir=tmp_path / "space")
    code = f"""
import json, datasets, kbvqa_hf
datasets.config.USE_PARQUET_EXPORT = False  # The dataset viewer is another host.
answers = kbvqa_hf.pipeline("kb-vqa", model="me/reader", dtype="float32")(*{inputs!r}, effort="high", top_k=3)
print(json.dumps([kbvqa_hf.__file__, answers, list(datasets.load_dataset("me/things")["train"]["caption"])]))
"""
    package_path, answers, captions = run_python(code, space_directory)
    assert Path(package_path).parent.parent.samefile(space_directory)
    assert answers == [pytest.approx(answer) for answer in expected_answers]
    assert captions == [row["caption"] for row in open_split(dataset)]
