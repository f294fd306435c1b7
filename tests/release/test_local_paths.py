import pytest

from kbvqa_hf.release.local_paths import shorten_paths
from kbvqa_hf.utils.hub import is_local_model


@pytest.mark.parametrize(
    "path",
    [
        "/home/ada/models/reader",
        "/Users/Ada Lovelace/My Models/reader",
        "~/models/reader",
        "../private/reader",
        r"C:\Users\ada\reader",
        r"C:\\Users\\ada\\reader",
        "file:///home/ada/reader",
    ],
)
def test_shorten_paths_keeps_only_the_name(path):
    assert shorten_paths(f'Based on "{path}", and tuned.') == 'Based on "reader", and tuned.'


@pytest.mark.parametrize(
    "text",
    ["https://example.org/home/ada", "them/reader", "data/train.parquet", "and/or 1/2", "</s> [/CAP] /no_think"],
)
def test_shorten_paths_keeps_other_text(text):
    assert shorten_paths(text) == text


def test_is_local_model_finds_relative_path_from_another_working_directory(tmp_path):
    (tmp_path / "project/models/captioner").mkdir(parents=True)
    assert is_local_model("models/captioner", tmp_path / "project/outputs/dataset")
    assert not is_local_model("them/captioner", tmp_path / "project/outputs/dataset")
