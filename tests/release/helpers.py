import io
import json
import os
import subprocess
import sys

import numpy as np
from PIL import ExifTags, Image

from kbvqa_hf.cli.main import main
from kbvqa_hf.data.build import build
from kbvqa_hf.data.sources import open_questions
from tests.data import fakes

CARD = """---
license: apache-2.0
model-index:
- name: reader
  results:
  - task: {type: visual-question-answering}
    dataset: {type: synthetic, name: Synthetic, split: validation}
    metrics:
    - {type: vqa_score, value: 12.5}
---
# Our reader

See [the manual](../docs/training.md), [the paper](https://example.org/paper) and ![the curve](curve.svg).
"""
SECRET = "Ada Secret"


def run_release(*arguments):
    return main(["release", "me", *map(str, arguments)])


def update_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes), encoding="utf-8")


def build_dataset(name, output_directory, **source_options):
    build(fakes.Processor(), open_questions(name, **source_options), output_directory, progress=False)
    return output_directory


def run_python(code, working_directory):
    """Return the JSON that `code` prints last. Only `working_directory` is added to the module search path."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    process = subprocess.run(
        [sys.executable, "-c", code], env=environment, cwd=working_directory, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout.splitlines()[-1])


def encode_image_with_metadata(image_format, orientation=6, mode="RGB", **options):
    """Return a file whose EXIF block has an author and a location."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    exif[ExifTags.Base.Artist] = SECRET
    exif[ExifTags.IFD.GPSInfo] = {ExifTags.GPS.GPSLatitudeRef: "N", ExifTags.GPS.GPSLatitude: (51.0, 30.0, 1.0)}
    pixels = np.random.default_rng(0).integers(0, 256, (24, 40, 4), dtype=np.uint8)
    output = io.BytesIO()
    Image.fromarray(pixels).convert(mode).save(output, image_format, exif=exif.tobytes(), **options)
    return output.getvalue()
