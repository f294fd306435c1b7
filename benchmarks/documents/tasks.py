"""The labeled questions of the document benchmarks. Each has a `split`: weights are fitted on "tuning" alone.

tables.json has one row of each of 15 invented tables, and questions by the column that they ask for. Those under ""
ask for none. They are model-written and model-labelled.
"""

import csv
import json
from pathlib import Path

from generate import generate_town

from kbvqa_hf.modeling.verification import BOOLEAN_CELLS, overlaps

SPLITS = ("tuning", "held_out")
MAX_EXTRA_WORDS = 2


def read_csv(path):
    with Path(path).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def load_grocery(data_directory):
    """Return the catalog's rows and the questions, with absolute image paths. Products alternate between splits."""
    directory = Path(data_directory, "grocery").resolve()
    catalog, questions = read_csv(directory / "catalog.csv"), read_csv(directory / "questions.csv")
    products = sorted({row["name"] for row in catalog} | {row["product"] for row in questions})
    for row in (*catalog, *questions):
        row["image"] = str(directory / row["image"])
    return catalog, [row | {"split": SPLITS[products.index(row["product"]) % 2]} for row in questions]


def load_encyclopedic(data_directory):
    """Return the path of the articles, and the questions as rows without an image."""
    directory = Path(data_directory, "encyclopedic")
    questions = read_csv(directory / "questions.csv")
    titles = sorted({row["search_text"] for row in questions})
    rows = [row | {"photo_hash": "", "split": SPLITS[titles.index(row["search_text"]) % 2]} for row in questions]
    return directory / "articles.csv", rows


def load_town(output_directory, coco_directory):
    """Return the directory of the town's documents, which are written now, and the questions."""
    questions = generate_town(output_directory)
    rows = [row | {"image": str(Path(coco_directory).resolve() / row["image"])} for row in questions]
    return Path(output_directory, "documents"), rows


def load_tables():
    """Return each table's row, with its questions as rows that name the item in `search_text`."""
    tables = json.loads(Path(__file__).with_name("tables.json").read_bytes())
    for table in tables:
        name = table["row"][table["name"]]
        table["questions"] = [
            {"question": question, "header": header, "search_text": name, "photo_hash": "", "split": table["split"]}
            for header, questions in table["questions"].items()
            for question in questions
        ]
    return tables


def write_as_prose(table):
    """Return a table's row as one sentence for each cell."""
    name = table["row"][table["name"]]
    return {
        header: f"The {header.replace('_', ' ').lower()} of {name} is {cell}."
        for header, cell in table["row"].items()
        if header != table["name"]
    }


def load_general_questions(data_directory):
    """Return OK-VQA's training questions, which no document here answers."""
    path = Path(data_directory, "okvqa", "OpenEnded_mscoco_train2014_questions.json")
    return [row["question"] for row in json.loads(path.read_bytes())["questions"]]


def has_same_core(answer, reference):
    """Return whether one text has the other as whole words, with at most `MAX_EXTRA_WORDS` more."""
    return overlaps(answer, reference) and abs(len(answer.split()) - len(reference.split())) <= MAX_EXTRA_WORDS


def is_from_cell(answer, cell):
    return overlaps(answer, cell) or overlaps(answer, BOOLEAN_CELLS.get(cell.lower(), cell))
