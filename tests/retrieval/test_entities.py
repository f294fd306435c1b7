"""Grouping rows and prose into entities."""

import pytest

from tests.retrieval.fakes import create_image, create_pipeline

pytestmark = pytest.mark.usefixtures("load_counts")
RED, GREEN = create_image("red"), create_image("green")


def list_entities(knowledge):
    index = create_pipeline(knowledge).vqa_model.document_answerer.search.index
    return [(entity.name, entity.passage_indices) for entity in index.entities]


def write_file(directory, name, text):
    (directory / name).write_text(text, encoding="utf-8")
    return directory / name


@pytest.mark.parametrize(
    "row",
    [
        {"supplier": "Holmberg", "Name": "Anjou"},
        {"id": "SKU-17", "price": "2.50", "Variety": "Anjou", "supplier": "Holmberg"},
    ],
)
def test_row_is_named_by_a_name_header_or_its_first_column_of_words(row):
    assert list_entities([row]) == [("Anjou", [0])]


def test_row_is_named_neither_by_a_category_nor_by_an_attribute():
    rows = [{"supplier": name, "group": "fruit", "variety": name * 2} for name in ("Ann", "Bob", "Cal")]
    assert [name for name, _ in list_entities(rows)] == ["AnnAnn", "BobBob", "CalCal"]
    assert list_entities([{"supplier": "Holmberg", "shelf": "4C"}] * 2) == [("", [0]), ("", [1])]


def test_rows_and_prose_with_one_name_are_one_entity():
    knowledge = [{"name": "Cats", "shelf": "1"}, {"item": "cat", "price": "2"}, "The cat is fed at 9."]
    assert list_entities(knowledge) == [("Cats", [0, 1, 2])]


@pytest.mark.parametrize(("second_shelf", "expected"), [("1", [[0, 1]]), ("2", [[0], [1]])])
def test_namesakes_with_their_own_images_are_apart_if_their_values_differ(second_shelf, expected):
    rows = [{"name": "vase", "image": RED, "shelf": "1"}, {"name": "vase", "image": GREEN, "shelf": second_shelf}]
    assert [indices for _, indices in list_entities(rows)] == expected


def test_prose_belongs_to_its_heading_and_not_to_what_it_mentions(tmp_path):
    text = "# Handbook\n## Cat\n### Diet\nIt eats trout.\n## Squirrel\n### Diet\nIt eats bread.\n"
    assert list_entities(write_file(tmp_path, "notes.md", text)) == [("Cat", [0]), ("Squirrel", [1])]


def test_prose_under_a_topic_belongs_to_its_own_subjects(tmp_path):
    text = "# Animals\n- The cat is fed by Anna Berg.\n- The squirrel is fed at 9.\n- Returns are free.\n"
    assert list_entities(write_file(tmp_path, "notes.md", text)) == [("cat", [0]), ("squirrel", [1])]


def test_prose_belongs_to_a_file_that_is_named_after_a_subject(tmp_path):
    assert list_entities(write_file(tmp_path, "goldfish.txt", "It eats bread.")) == [("goldfish", [0])]


def test_phrase_that_is_stated_of_many_subjects_is_no_entity():
    animals = ["cat", "squirrel", "sparrow", "beetle", "gazelle", "wombat"]
    assert [name for name, _ in list_entities([f"The {animal} is on the boat." for animal in animals])] == animals
