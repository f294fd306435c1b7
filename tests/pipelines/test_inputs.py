"""The calling conventions, and invalid input."""

import io

import datasets
import numpy as np
import pytest
from transformers.pipelines.pt_utils import KeyDataset

WHAT, WHY = "What is this?", "Why is the dog red?"


def test_single_question_has_several_forms(echo_pipeline, image_paths):
    path, row = image_paths[1], {"image": image_paths[1], "question": WHAT}
    assert echo_pipeline(path, WHAT) == (1, WHAT)
    assert echo_pipeline(path, question=WHAT) == (1, WHAT)
    assert echo_pipeline({"image": path}, WHAT) == (1, WHAT)
    assert echo_pipeline(row) == (1, WHAT)
    assert echo_pipeline(**row) == (1, WHAT)
    assert echo_pipeline(inputs=row) == (1, WHAT)


def test_single_image_has_several_types(echo_pipeline, noise_images):
    noise_images[1].save(file := io.BytesIO(), "PNG")
    for image in (noise_images[1], np.asarray(noise_images[1]), file, file.getvalue(), {"bytes": file.getvalue()}):
        assert echo_pipeline(image, WHAT) == (1, WHAT)


@pytest.mark.parametrize("convert", [list, tuple, np.array])
def test_sequence_of_images_gives_a_list(echo_pipeline, image_paths, convert):
    assert echo_pipeline(convert(image_paths[:2]), WHAT) == [(0, WHAT), (1, WHAT)]


def test_stack_of_arrays_gives_a_list(echo_pipeline, noise_images):
    assert echo_pipeline(np.stack([noise_images[3]] * 2), WHY) == [(3, WHY)] * 2


def test_list_of_questions_gives_every_combination_question_by_question(echo_pipeline, image_paths):
    assert echo_pipeline(image_paths[0], [WHAT, WHY]) == [(0, WHAT), (0, WHY)]
    assert echo_pipeline(image_paths[:2], [WHAT, WHY]) == [(0, WHAT), (1, WHAT), (0, WHY), (1, WHY)]


def test_list_of_rows_keeps_its_order(echo_pipeline, image_paths):
    expected = [(2, WHY), (0, WHAT), (2, WHAT)]
    rows = [{"image": image_paths[index], "question": question} for index, question in expected]
    assert echo_pipeline(rows, batch_size=2) == expected
    assert echo_pipeline(rows[:1]) == expected[:1]


def test_empty_list_gives_an_empty_list(echo_pipeline, image_paths):
    assert echo_pipeline([]) == []
    assert echo_pipeline([], WHAT) == []
    assert echo_pipeline(image_paths[0], []) == []


def test_dataset_gives_an_iterator(echo_pipeline, image_paths):
    dataset = datasets.Dataset.from_dict({"image": image_paths[:2], "question": [WHAT, WHY]})
    with_images = dataset.cast_column("image", datasets.Image())
    for rows in (dataset, with_images, with_images.with_format("torch"), with_images.to_iterable_dataset()):
        answers = echo_pipeline(rows)
        assert iter(answers) is answers
        assert list(answers) == [(0, WHAT), (1, WHY)]
    for images in (KeyDataset(with_images, "image"), with_images["image"], iter(image_paths[:2]), with_images):
        assert list(echo_pipeline(images, WHY)) == [(0, WHY), (1, WHY)]
    with pytest.raises(ValueError, match="one split"):
        echo_pipeline(datasets.DatasetDict(train=dataset))


@pytest.mark.parametrize(
    ("columns", "choices", "expected"),
    [
        ({}, None, ("a", "b")),
        ({}, False, ()),
        ({}, ["", "c"], ("c",)),
        ({"answers": ["a"]}, None, ()),
        ({"answers": ["a"]}, True, ("a", "b")),
        ({"choices": []}, None, ()),
    ],
)
def test_choices_option_selects_a_rows_choices(echo_pipeline, image_paths, columns, choices, expected):
    row = {"image": image_paths[0], "question": WHAT, "choices": ["a", " ", "b"]} | columns
    assert echo_pipeline(row, choices=choices) == (0, WHAT, *expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"top_k": 0}, "`top_k`"),
        ({"batch_size": 1.5}, "`batch_size`"),
        ({"effort": "max"}, "`effort`"),
        ({"min_score": 50}, "`min_score`"),
        ({"choices": "red"}, "list of strings"),
        ({"image": {"image": "a.jpg", "choices": [""]}, "choices": True}, "has none"),
        ({"detector": None}, "no option `detector`"),
        ({"question": " "}, "question is empty"),
        ({"question": None}, "without a question"),
        ({"question": "?" * 5000}, "over the limit"),
        ({"image": None}, "no image"),
        ({"image": "absent.jpg"}, "absent.jpg"),
        ({"image": b"<html>"}, "not an image"),
        ({"image": [{"photo": "a.jpg", "question": WHAT}], "question": None}, 'Input 0: There is no "image"'),
        ({"image": iter([]), "question": [WHAT, WHY]}, "only once"),
    ],
)
def test_invalid_input_is_named(echo_pipeline, image_paths, arguments, message):
    with pytest.raises(ValueError, match=message):
        echo_pipeline(**{"image": image_paths[0], "question": WHAT, **arguments})


def test_invalid_item_fails_before_any_of_a_list_is_answered(echo_pipeline, image_paths, monkeypatch):
    monkeypatch.setattr(echo_pipeline, "_forward", None)
    with pytest.raises(ValueError, match=r"Input 4: .*absent\.jpg"):
        echo_pipeline([*image_paths, "absent.jpg"], WHAT, batch_size=1)
    with pytest.raises(ValueError, match="Input 1: The question is empty"):
        echo_pipeline(image_paths[0], [WHAT, ""], batch_size=1)


@pytest.mark.parametrize(
    ("count", "effort", "message"), [(100, "low", "over the limit of 16,000"), (10, "medium", "choices included")]
)
def test_long_choices_are_rejected_before_a_model_runs(
    echo_pipeline, image_paths, monkeypatch, count, effort, message
):
    monkeypatch.setattr(echo_pipeline, "_forward", None)
    row = {"image": image_paths[0], "question": WHAT}
    choices = [f"{index}{'z' * 990}" for index in range(count)]
    with pytest.raises(ValueError, match=f"Input 1: .*{message}"):
        echo_pipeline([row, row | {"choices": choices}], effort=effort, batch_size=1)
