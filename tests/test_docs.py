"""The manual's examples run, its commands parse, its links resolve, and its references match the code."""

import re
import shlex
import shutil
from importlib import import_module
from pathlib import Path
from urllib.parse import unquote

import pytest
from PIL import Image

from docs.generate_reference import generate_pages
from kbvqa_hf.cli.main import COMMANDS, main
from tests import default_models

ROOT = Path(__file__).parent.parent
DIRECTORY_NAMES = ("evaluate_metrics", "dataset_scripts", "processing", "modeling")
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
CARDS = [
    page for directory in (*DIRECTORY_NAMES, "model_cards", "benchmarks") for page in (ROOT / directory).rglob("*.md")
]
PAGES = sorted({*MANUAL, *CARDS, *ROOT.glob("*.md")})
BLOCK = re.compile(
    r"(?ms)^(?P<skip> *<!-- not run: [^\n]+ -->\n)?(?P<indent> *)```(?P<language>\w*)\n(?P<code>.*?)^ *```$"
)
COMMAND = re.compile(r"(?:^|&& |-m )(?:\w+=\S+ )*(?:\.venv/bin/)?kbvqa(?:_hf)? (.+)")


def get_relative_path(page):
    return page.relative_to(ROOT).as_posix()


def read_page(page):
    return page.read_text(encoding="utf-8")


def find_code_blocks(page, *languages):
    return [block for block in BLOCK.finditer(read_page(page)) if block["language"] in languages]


def extract_examples(page):
    """Return each block that is to run, padded so that a traceback gives its line in the page."""
    return [
        "\n" * block.string.count("\n", 0, block.start("code")) + re.sub(f"(?m)^{block['indent']}", "", block["code"])
        for block in find_code_blocks(page, "python")
        if not block["skip"]
    ]


def extract_commands(page):
    for block in find_code_blocks(page, "bash", "sh", "shell"):
        for line in block["code"].replace("\\\n", " ").splitlines():
            if match := COMMAND.search(line.strip()):
                words = shlex.split(match[1], comments=True)
                yield words[: next((index for index, word in enumerate(words) if word in ("|", ">", "&&")), None)]


def extract_anchors(page):
    headings = re.findall(r"(?m)^#+ (.+)$", BLOCK.sub("", read_page(page)))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return default_models.fill_cache(tmp_path_factory.mktemp("hub"))


@pytest.fixture
def checkout(tmp_path, monkeypatch, cache, noise_images):
    """A temporary working directory, with tiny models in place of the default ones."""
    for directory in DIRECTORY_NAMES:
        if (ROOT / directory).is_dir():
            shutil.copytree(ROOT / directory, tmp_path / directory)
    noise_images[0].resize((160, 120), Image.Resampling.NEAREST).save(tmp_path / "cat.jpg")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / ".cache")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    default_models.use_tiny_models(monkeypatch, cache)


@pytest.mark.parametrize("page", [page for page in MANUAL if extract_examples(page)], ids=get_relative_path)
def test_examples_run(page, checkout):
    namespace = {"__name__": "__main__"}
    for code in extract_examples(page):
        exec(compile(code, page, "exec"), namespace)


@pytest.mark.parametrize("page", [page for page in PAGES if any(extract_commands(page))], ids=get_relative_path)
def test_commands_parse(page, monkeypatch):
    for words in extract_commands(page):
        if words[0] in COMMANDS:
            monkeypatch.setattr(import_module(f"kbvqa_hf.cli.{words[0]}"), "run", lambda args: 0)
        try:
            status = main(words)
        except SystemExit as error:
            status = error.code
        assert status == 0, f"kbvqa {shlex.join(words)}"


@pytest.mark.parametrize("page", PAGES, ids=get_relative_path)
def test_links_resolve(page):
    prose = re.sub(r"`[^`\n]*`", "", BLOCK.sub("", read_page(page)))
    for link in re.findall(r'(?:\]\(|src=")(?![a-z]+:)([^)"\s]+)', prose):
        path, _, anchor = unquote(link).partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or target.suffix != ".md" or anchor in extract_anchors(target), link


def test_generated_references_are_current():
    for path, text in generate_pages().items():
        assert read_page(path) == text, f"{path.name} is out of date. Run `make docs`."


def test_model_card_equals_the_shipped_one():
    card = read_page(ROOT / "model_cards" / "kbvqa.md").replace("../kbvqa_hf/checkpoint/", "")
    assert card == read_page(ROOT / "kbvqa_hf" / "checkpoint" / "README.md")


def test_the_demo_shows_all_three_uses(checkout, monkeypatch, capsys):
    pytest.importorskip("skimage")
    from examples import demo

    monkeypatch.setattr("sys.argv", ["demo.py", "--set", "caption_max_tokens=4", "--set", "candidates=2"])
    demo.main()
    output = capsys.readouterr().out
    assert "chelsea.png: What is a baby of this animal called?" in output
    assert output.count("objects: cat") == 12
    assert "num_rows: 12" in output
    assert "{'vqa_score': 0.0, 'protocol': 'standard'}" in output
