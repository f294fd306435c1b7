import pytest

from kbvqa_hf.retrieval.chunking import MAX_PASSAGE_CHARACTERS, split_row, split_text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("cat: Dr Okafor\nparrot: Mr Lindqvist Jr.", ["cat: Dr Okafor", "parrot: Mr Lindqvist Jr."]),
        ("blue vase - 4C\nred kite - 9A", ["blue vase - 4C", "red kite - 9A"]),
        ("cat Okafor\nparrot Lindqvist\ndog Chen", ["cat Okafor", "parrot Lindqvist", "dog Chen"]),
        ("Blue vase\nshelf: 4C\nprice: 12", ["Blue vase: shelf: 4C", "Blue vase: price: 12"]),
        ("Name: vase\nShelf: 4C", ["Name: vase; Shelf: 4C"]),
        ("Pet: cat\nPen: 4\nPet: dog\nPen: 5", ["Pet: cat; Pen: 4", "Pet: dog; Pen: 5"]),
        ("Pet: cat\nPen: 4\n\nPet: dog\nPen: 5", ["Pet: cat; Pen: 4", "Pet: dog; Pen: 5"]),
        ("The cat is fed by\nDr Okafor.", ["The cat is fed by Dr Okafor."]),
        ("The cat is fed\nevery morning by\nDr Okafor", ["The cat is fed every morning by Dr Okafor"]),
    ],
)
def test_split_text_separates_list_entries_but_not_wrapped_lines_or_records(text, expected):
    assert [chunk.text for chunk in split_text(text)] == expected


def test_split_text_does_not_join_a_long_list_under_a_name_label():
    lines = ["name: shelf", *(f"vase {index}: 4C" for index in range(20))]
    assert [chunk.text for chunk in split_text("\n".join(lines))] == lines


@pytest.mark.parametrize("text", ["Ask Dr. Okafor about the heron. " * 99, "many words\n" * 300, "x" * 100_000])
def test_split_text_limits_the_length_and_loses_nothing(text):
    chunks = [chunk.text for chunk in split_text(text)]
    assert max(map(len, chunks)) <= MAX_PASSAGE_CHARACTERS + 1
    assert "".join("".join(chunks).split()) == "".join(text.split())
    assert not any(chunk.endswith("Dr.") for chunk in chunks)


def test_split_row_starts_each_chunk_with_the_key_cells():
    chunks = list(split_row({"item": "vase", "code": "V-1", "story": "It was found in a shed. " * 50, "aisle": "4"}))
    assert len(chunks) > 2
    assert all(chunk.startswith("item: vase; code: V-1; ") for chunk in chunks)
    assert sum(chunk.count("shed") for chunk in chunks) == 50
    assert chunks[-1].endswith("aisle: 4")
