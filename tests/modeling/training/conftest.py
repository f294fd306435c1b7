import pytest

from kbvqa_hf import KBVQATrainer
from kbvqa_hf.modeling.training.recipe import Recipe
from kbvqa_hf.modeling.training.trainer import training_arguments
from tests.modeling.training.synthetic_data import described_rows, save_built_benchmarks


@pytest.fixture(autouse=True)
def disable_downloads(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    return save_built_benchmarks(tmp_path_factory.mktemp("training"))


@pytest.fixture
def create_trainer(tiny_reader, tmp_path):
    """A factory that takes recipe keys. `arguments` go to `TrainingArguments`, and `options` to the trainer."""

    def create(model=tiny_reader, rows=None, eval_rows=None, arguments=(), options=(), **overrides):
        recipe = Recipe(dtype="float32", batch_size=4, learning_rate=0.01, warmup=0).with_overrides(**overrides)
        arguments = {"use_cpu": True, "save_strategy": "no", "disable_tqdm": True, **dict(arguments)}
        args = training_arguments(recipe, tmp_path / "run", **arguments)
        rows = rows or described_rows()
        return KBVQATrainer(model, args, train_dataset=rows, eval_dataset=eval_rows, recipe=recipe, **dict(options))

    return create
