"""The demo's sample questions, and the example catalog that `examples/draw_catalog.py` draws."""

from importlib.resources import files
from pathlib import Path

from kbvqa_hf.utils.imports import import_optional

CATALOG_DIRECTORY = Path(__file__).parent / "example_catalog"
CATALOG_PATH = CATALOG_DIRECTORY / "catalog.csv"
CATALOG_SAMPLES = {
    CATALOG_DIRECTORY / "queries" / "soda.jpg": "Who supplies this?",
    CATALOG_DIRECTORY / "queries" / "jam.jpg": "Which shelf does this go on?",
    CATALOG_DIRECTORY / "queries" / "coffee.jpg": "Who is the supplier of this?",  # That cell is empty.
    CATALOG_DIRECTORY / "queries" / "unknown.jpg": "How much does this cost?",  # The catalog lacks this product.
}
"""A question for each query image."""


def get_general_samples() -> dict[Path, str]:
    """Return a question that needs no documents for some of scikit-image's sample images."""
    directory = Path(str(files(import_optional("skimage", "demo")) / "data"))
    return {
        directory / "coffee.png": "Which stimulant does this drink contain?",
        directory / "astronaut.png": "Which agency does this person work for?",
        directory / "chelsea.png": "What is a baby of this animal called?",
    }
