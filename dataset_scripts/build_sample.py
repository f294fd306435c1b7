"""Build dataset_scripts/sample from the images that scikit-image installs. Takes `kbvqa build`'s options."""

import json
import sys
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory

from kbvqa_hf.cli.main import main
from kbvqa_hf.data.question_tables import read_questions
from kbvqa_hf.utils.imports import import_optional

SCRIPT_DIRECTORY = Path(__file__).parent
MATCHES_FOR_FULL_SCORE = 3

if __name__ == "__main__":
    rows = [
        row.values | {"answers": row.values["answers"] * MATCHES_FOR_FULL_SCORE}
        for row in read_questions(SCRIPT_DIRECTORY / "sample_questions.csv")
    ]
    options = {
        "--image-directory": files(import_optional("skimage", "demo")) / "data",
        "--out": SCRIPT_DIRECTORY / "sample",
        "--split": "validation",
        "--about": SCRIPT_DIRECTORY / "cards/sample.md",
    }
    with TemporaryDirectory() as directory:
        table = Path(directory) / "sample_questions.json"
        table.write_text(json.dumps(rows), encoding="utf-8")
        flags = [f"{flag}={value}" for flag, value in options.items()]
        sys.exit(main(["build", str(table), "--text-only", *flags, *sys.argv[1:]]))
