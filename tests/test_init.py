import ast
import pydoc
import re
from pathlib import Path

import pytest

import kbvqa_hf

PUBLIC_NAMES = {"pipeline", "KBVQAProcessor", "KBVQAConfig", "KBVQATrainer", "Recipe", "HostedReader", "draw_boxes"}


def test_dir_lists_the_public_api():
    assert set(dir(kbvqa_hf)) == {*kbvqa_hf.__all__, "__version__"}
    assert set(kbvqa_hf.__all__) >= PUBLIC_NAMES


def test_help_documents_every_public_name():
    text = pydoc.plaintext.document(kbvqa_hf)
    assert [name for name in kbvqa_hf.__all__ if not re.search(rf"(?m)^    (class )?{name}\(", text)] == []


def test_type_checkers_see_every_public_name():
    nodes = ast.walk(ast.parse(Path(kbvqa_hf.__file__).read_text(encoding="utf-8")))
    assert {node.asname for node in nodes if isinstance(node, ast.alias) and node.asname} == set(kbvqa_hf.__all__)


def test_unknown_name_raises_attribute_error():
    with pytest.raises(AttributeError, match="no attribute 'pipelin'"):
        kbvqa_hf.pipelin  # noqa: B018
