"""The few-shot method through the pipeline: `examples=`, votes and guided captions."""

import re
from pathlib import Path

import numpy as np
import pytest
from datasets import load_dataset

from kbvqa_hf import HostedReader, pipeline
from kbvqa_hf.cli.main import main
from kbvqa_hf.retrieval import few_shot
from kbvqa_hf.retrieval.few_shot import ExampleSelector
from tests.data.fakes import save_csv
from tests.mock_server import MockServer

FEW_SHOT_PROCESSOR = Path(__file__).parents[2] / "processing/few_shot"
ANSWERS = ["answer0", "answer1", "answer2", "answer3"]


class FakeTextEncoder:
    """Only the questions that contain a 3 are similar to one that does."""

    model_id = "fake"

    def __init__(self, *_):
        pass

    def embed(self, texts):
        return np.array([[1, 0] if "3" in text else [-1, 0] for text in texts], np.float32)

    embed_cached = embed


@pytest.fixture(scope="module")
def dataset_directory(tmp_path_factory, image_paths, tiny_flags):
    """A built dataset with a train question on each image, and one validation question."""
    directory = tmp_path_factory.mktemp("examples")
    rows = [
        {"image": path, "question": f"What is {index}?", "answers": ANSWERS[index]}
        for index, path in enumerate(image_paths)
    ]
    for split, split_rows in (("train", rows), ("validation", [rows[0] | {"answers": "held out"}])):
        table_path = save_csv(directory / f"{split}.csv", split_rows)
        assert main(["build", str(table_path), "--out", str(directory / "built"), "--split", split, *tiny_flags]) == 0
    return directory / "built"


@pytest.fixture(autouse=True)
def fake_text_encoder(monkeypatch):
    monkeypatch.setattr(few_shot, "TextEncoder", FakeTextEncoder)


@pytest.fixture
def image(noise_images):
    return noise_images[0].rotate(180)


def get_evidence(vqa, image, question="What is 3?"):
    return vqa(image, question, effort="high", return_evidence=True)[0]["evidence"]


def get_shot_answers(vqa, image):
    return [[shot["answer"] for shot in shots] for shots in get_evidence(vqa, image)["shots"]]


def test_shots_come_from_the_train_split_with_the_most_similar_last(vqa, dataset_directory, image):
    vqa = vqa.replace(examples=dataset_directory)
    (answers,) = get_shot_answers(vqa, image)
    assert answers[0] == "answer3"
    assert sorted(answers) == ANSWERS
    assert re.findall(r"answer\d", get_evidence(vqa, image)["prompt"]) == answers[::-1]
    assert get_shot_answers(vqa.replace(examples=load_dataset(str(dataset_directory))["train"]), image) == [answers]
    assert get_shot_answers(vqa.replace(examples=None), image) == []


def test_shots_exclude_the_questions_own_image(vqa, dataset_directory, image_paths):
    assert sorted(*get_shot_answers(vqa.replace(examples=dataset_directory), image_paths[3])) == ANSWERS[:3]


@pytest.mark.parametrize("source", ["directory", "rows", "selector"])
def test_replace_changes_the_strategy_and_otherwise_keeps_the_selector(vqa, dataset_directory, image, source):
    rows = list(load_dataset(str(dataset_directory))["train"].remove_columns("image"))
    sources = {"directory": str(dataset_directory), "rows": iter(rows), "selector": ExampleSelector(rows)}
    vqa = vqa.replace(examples=sources[source])
    assert vqa.replace(shots=2).vqa_model.example_selector is vqa.vqa_model.example_selector
    (context,) = vqa.processor.describe([image], ["What is 3?"])
    for strategy in ("random", "latent", "similarity"):
        vqa = vqa.replace(shot_selection=strategy)
        (expected,) = ExampleSelector(rows, strategy).select_examples([context], 4)
        assert vqa.provenance()["examples"]["strategy"] == strategy
        assert get_shot_answers(vqa, image) == [[shot.answer for shot in expected]]


def test_shot_vectors_selects_by_a_column_of_the_users_embeddings(vqa, image):
    rows = [{"question": "Why?", "answers": [ANSWERS[index]], "mcan": [index, 1 - index]} for index in (0, 1)]
    vqa = vqa.replace(examples=rows, shot_vectors="mcan", shots=1)
    for row in rows:
        assert get_shot_answers(vqa, {"image": image, "mcan": row["mcan"]}) == [row["answers"]]


def test_directory_that_was_not_built_is_rejected(vqa, tmp_path):
    with pytest.raises(FileNotFoundError, match="not a built dataset"):
        vqa.replace(examples=tmp_path)


def test_several_prompts_get_different_shots_run_as_one_batch_and_vote(vqa, dataset_directory, image, monkeypatch):
    vqa, task_counts, run = vqa.replace(examples=dataset_directory, shots=2, prompts=2), [], vqa.reader.decoder.run
    monkeypatch.setattr(vqa.reader.decoder, "run", lambda tasks: task_counts.append(len(tasks)) or run(tasks))
    evidence = get_evidence(vqa, image)
    assert sorted(shot["answer"] for shots in evidence["shots"] for shot in shots) == ANSWERS
    assert task_counts == [2]
    assert len(evidence["shots"]) == 2
    assert sum(evidence["votes"].values()) == 2


def test_majority_of_hosted_replies_wins_after_normalization(dataset_directory, image, tiny_components):
    with MockServer("cat", "dog\nQuestion: Why?", "The dog.") as server:
        reader = HostedReader(server.url, "big", concurrency=1)
        vqa = pipeline("kb-vqa", model=reader, examples=dataset_directory, shots=1, prompts=3, **tiny_components)
        assert list(get_evidence(vqa, image)["votes"].items()) == [("dog", 2), ("cat", 1)]


def test_least_similar_shot_is_dropped_to_fit_the_prompt(vqa, dataset_directory, image):
    vqa = vqa.replace(examples=dataset_directory)
    evidence = get_evidence(vqa, image)
    truncated = get_evidence(vqa.replace(max_prompt_tokens=evidence["prompt_tokens"] - 1), image)
    assert truncated["shots"] == [evidence["shots"][0][:-1]]


def test_default_captioner_generates_guided_captions_without_encoding_again(vqa, image):
    vqa, encoder_calls = vqa.replace(guided_captions=2), []
    vqa.clear_cache()
    encoder = vqa.processor.extractor.get_captioner().model.model.vision_model.encoder
    with encoder.register_forward_hook(lambda *_: encoder_calls.append(1)):
        evidence = get_evidence(vqa, image)
    assert len(evidence["guided_captions"]) in (1, 2)
    assert len(encoder_calls) == 1
    assert " ".join(evidence["guided_captions"][0].replace("\0", " ").split()) in evidence["prompt"]
    assert get_evidence(vqa, image)["guided_captions"] == evidence["guided_captions"]


def test_few_shot_processor_selects_the_papers_method(tiny_reader, tiny_blip, dataset_directory, image):
    captioner, itm_model = tiny_blip
    models = {"model": tiny_reader, "captioner": captioner, "guide": itm_model, "shot_encoder": itm_model}
    vqa = pipeline("kb-vqa", processor=FEW_SHOT_PROCESSOR, examples=dataset_directory, dtype="float32", **models)
    evidence = get_evidence(vqa, image, "what is red")
    assert len(evidence["guided_captions"]) == 9
    assert evidence["route"] == "generated"
    assert not evidence["caption"]
    assert len(evidence["shots"]) == len(ANSWERS)
    assert sum(evidence["votes"].values()) == len(ANSWERS)
    assert vqa.replace(shot_selection="random").provenance()["examples"]["embedder"] is None
