"""Build the released A-OKVQA dataset: every split, with the default processor. Takes `kbvqa build`'s options."""

import sys
from pathlib import Path

from kbvqa_hf.cli.main import main

ABOUT_PATH = Path(__file__).parent / "cards" / "aokvqa.md"

if __name__ == "__main__":
    sys.exit(main(["build", "aokvqa", "--out", "outputs/aokvqa", "--about", str(ABOUT_PATH), *sys.argv[1:]]))
