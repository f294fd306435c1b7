"""Build the released OK-VQA dataset: every split, with the default processor. Takes `kbvqa build`'s options."""

import sys
from pathlib import Path

from kbvqa_hf.cli.main import main

ABOUT_PATH = Path(__file__).parent / "cards" / "okvqa.md"

if __name__ == "__main__":
    sys.exit(main(["build", "okvqa", "--out", "outputs/okvqa", "--about", str(ABOUT_PATH), *sys.argv[1:]]))
