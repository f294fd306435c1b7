"""Build the wheel, install it in a new environment outside the checkout, and use it there, offline.

The new environment reuses this one's dependencies, which would take minutes to install again.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).resolve().parent.parent
SMOKE_TEST = """
import sys
from pathlib import Path

import evaluate
import tiny_models
from PIL import Image

import kbvqa_hf
from kbvqa_hf.metrics import METRICS

assert Path(kbvqa_hf.__file__).is_relative_to(sys.prefix), kbvqa_hf.__file__
tiny_models.save("reader", *tiny_models.create_reader())
tiny_models.save("captioner", *tiny_models.create_captioner())
Image.new("RGB", (80, 60), "red").save("red.png")
vqa = kbvqa_hf.pipeline("kb-vqa", model="reader", captioner="captioner", detector=None, dtype="float32")
print(vqa("red.png", "Which color is this?"))
for name in METRICS:
    evaluate.load(kbvqa_hf.metric_path(name))
score = evaluate.load(kbvqa_hf.metric_path("vqa_score"))
print(result := score.compute(predictions=["Cats"], references=[["cat"] * 3], protocol="lenient"))
assert result["vqa_score"] == 1
"""
MODEL_FLAGS = "--model reader --captioner captioner --detector none --dtype float32"


def build_wheel(work_directory: Path) -> Path:
    """Build from a clone of the last commit, so that the wheel holds only what an install from a git URL would."""
    subprocess.run(["git", "clone", "--quiet", ROOT, work_directory / "clone"], check=True)
    build = [sys.executable, "-m", "build", "--outdir", work_directory / "dist", work_directory / "clone"]
    subprocess.run(build, check=True, stdout=subprocess.DEVNULL)
    package = (work_directory / "clone" / "kbvqa_hf").rglob("*")
    expected = {file.relative_to(work_directory / "clone").as_posix() for file in package if file.is_file()}
    [wheel] = (work_directory / "dist").glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        if missing := {name for name in expected - set(archive.namelist()) if "__pycache__" not in name}:
            sys.exit(f"The wheel lacks {', '.join(sorted(missing))}.")
    return wheel


def install_wheel(wheel: Path, prefix: Path) -> Path:
    """Create an environment with the wheel, and return its scripts directory."""
    venv.create(prefix)
    paths = sysconfig.get_paths("venv", vars={"base": prefix, "platbase": prefix})
    pip = [sys.executable, "-m", "pip", "--quiet", "--python", prefix]
    subprocess.run([*pip, "install", "--no-deps", wheel], check=True)
    # A directory in a .pth file comes last, and its own .pth files, such as the editable install's, are not run.
    Path(paths["purelib"], "dependencies.pth").write_text(sysconfig.get_path("purelib"), encoding="utf-8")
    return Path(paths["scripts"])


def main() -> None:
    with TemporaryDirectory() as directory:
        work_directory = Path(directory).resolve()
        scripts_directory = install_wheel(build_wheel(work_directory), work_directory / "env")
        shutil.copy(ROOT / "tests" / "tiny_models.py", work_directory)
        (work_directory / "questions.csv").write_text(
            "image,question,answers\nred.png,Which café?,red\n", encoding="utf-8"
        )
        # cp437 is the code page of a legacy Windows console.
        offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(work_directory / "cache"), "PYTHONIOENCODING": "cp437"}
        for program, *arguments in (
            ["python", "-c", SMOKE_TEST],
            ["kbvqa", *f"predict questions.csv --out answers.jsonl {MODEL_FLAGS}".split()],
            ["kbvqa", "score", "answers.jsonl", "--references", "questions.csv"],
        ):
            subprocess.run(
                [scripts_directory / program, *arguments], check=True, cwd=work_directory, env=os.environ | offline
            )
    print("The wheel works.")


if __name__ == "__main__":
    main()
