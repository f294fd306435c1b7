"""A built dataset's card. Its YAML header tells `load_dataset` where the splits are."""

import json
import logging
from collections.abc import Collection
from pathlib import Path

import pyarrow.parquet as pq
import yaml
from datasets.info import DatasetInfo, DatasetInfosDict
from huggingface_hub import DatasetCard, DatasetCardData

from kbvqa_hf.data.benchmarks import BENCHMARKS
from kbvqa_hf.data.manifest import Manifest
from kbvqa_hf.data.shards import merge_schemas, to_features
from kbvqa_hf.utils.errors import prefix_errors
from kbvqa_hf.utils.files import compute_digest
from kbvqa_hf.utils.templates import TEMPLATE_DIRECTORY

logger = logging.getLogger(__name__)

CARD_NAME = "README.md"
CONFIG_DIRECTORIES = {"default": "data", "text": "text"}
_COCO_CREDIT = """
The images are those of [COCO](https://cocodataset.org) (Lin et al., ECCV 2014). Each stays under its Flickr owner's
license, and some forbid commercial use or changes. The `text` config holds none of them."""
SOURCE_CREDITS = {
    "okvqa": """\
Questions and answers: [OK-VQA](https://okvqa.allenai.org) (Marino, Rastegari, Farhadi and Mottaghi, CVPR 2019),
written by its crowd workers, under CC BY 4.0. `validation` is the split that its authors test on."""
    + _COCO_CREDIT,
    "aokvqa": """\
Questions, choices, answers and rationales: [A-OKVQA](https://github.com/allenai/aokvqa) (Schwenk, Khandelwal, Clark,
Marino and Mottaghi, ECCV 2022), written by its crowd workers. Its repository is under Apache-2.0. The `test` split's
answers are private."""
    + _COCO_CREDIT,
    None: "Questions, answers and images come from the sources named below, and stay under their owners' terms.",
}
LICENSES = {"okvqa": "cc-by-4.0", "aokvqa": "apache-2.0", None: "other"}
COLUMN_DESCRIPTIONS = {
    "question_id": "Unique within its split.",
    "image": "The image file. Not in the `text` config.",
    "photo_name": "The image's file name.",
    "answers": "The reference answers, unnormalized.",
    "stemmed_answers": "The references in the form that OK-VQA's official script scores against.",
    "photo_hash": "A digest of the image file.",
    "caption": "The captioner's description of the image.",
    "objects": "`label`, `score` and `box` (x1, y1, x2, y2, in pixels after EXIF rotation), by descending score.",
    "photo_text": "The OCR lines.",
    "guided_captions": "Question-guided captions.",
    "candidates": "The vision model's answers, by descending log-probability. They do not depend on the choices.",
    "weighed_choices": "The vision model's log-probability of each choice that is not blank.",
    "photo_vector": "An embedding of the image, for selecting few-shot examples.",
    "latent_vector": "The vision model's hidden state at the start of its answer, for the same purpose.",
}


def render_dataset_card(directory: Path, manifest: Manifest) -> str:
    """Return a new card for `manifest`, whose Parquet files are in `directory`."""
    header, columns = _create_header(directory, manifest)
    card = DatasetCard.from_template(
        header,
        template_path=str(TEMPLATE_DIRECTORY / "dataset_card.md"),
        **_render_sections(manifest, columns),
    )
    return str(card)


def read_dataset_card(directory: Path) -> DatasetCard | None:
    """Return the card in `directory`, or None if there is none. Raise a ValueError if it is malformed."""
    path = directory / CARD_NAME
    if not path.is_file():
        return None
    with prefix_errors(path, yaml.YAMLError):
        return DatasetCard(path.read_text(encoding="utf-8-sig"))


def update_dataset_card(directory: Path, previous_manifest: Manifest, manifest: Manifest) -> str:
    """Return the card in `directory` with what changed between the manifests applied, and the user's edits kept."""
    card = read_dataset_card(directory)
    if card is None or previous_manifest["benchmark"] != manifest["benchmark"]:
        return render_dataset_card(directory, manifest)
    header, columns = _create_header(directory, manifest)
    added_configs = [item for item in card.data.get("configs") or () if item["config_name"] not in CONFIG_DIRECTORIES]
    card.data["configs"] = header["configs"] + added_configs
    card.data["dataset_info"] = header["dataset_info"]
    previous_columns = [name for name in COLUMN_DESCRIPTIONS if f"| `{name}` |" in card.text]
    previous_sections = _render_sections(previous_manifest, previous_columns)
    for name, section in _render_sections(manifest, columns).items():
        if section == previous_sections[name]:
            continue
        if previous_sections[name] in card.text:
            card.text = card.text.replace(previous_sections[name], section, 1)
        elif section not in card.text:
            if name == "about":
                card.text = f"{section}\n\n{card.text}"
            logger.warning(f"The {name} text of {directory / CARD_NAME} was edited, so it is kept. Check it by hand.")
    return str(card)


def _get_title(manifest: Manifest) -> str:
    benchmark = manifest["benchmark"]
    return f"{BENCHMARKS[benchmark].title}, described" if benchmark else "Described images and questions"


def _create_header(directory: Path, manifest: Manifest) -> tuple[DatasetCardData, list[str]]:
    """Return the card's metadata, and the names of the columns."""
    benchmark, splits = manifest["benchmark"], manifest["splits"]
    configs = list(next(iter(splits.values()))["files"])
    features = {}
    for config in configs:
        schemas = [pq.read_schema(directory / split["files"][config][0]) for split in splits.values()]
        features[config] = to_features(merge_schemas(schemas))
    header = DatasetCardData(
        pretty_name=_get_title(manifest),
        license=LICENSES[benchmark],
        language=["en"] if benchmark else None,
        task_categories=["visual-question-answering"],
        tags=["kb-vqa"],
        configs=[
            {
                "config_name": config,
                "default": config == configs[0],
                # `datasets` keys its cache on this header, and would otherwise serve a rebuilt directory's old rows.
                "description": f"Content {compute_digest(splits)}",
                "data_files": [{"split": name, "path": split["files"][config]} for name, split in splits.items()],
            }
            for config in reversed(configs)  # The first config's files must exist, and `text` can be shared alone.
        ],
    )
    infos = DatasetInfosDict({config: DatasetInfo(features=features[config]) for config in configs})
    infos.to_dataset_card_data(header)
    return header, list(features[configs[0]])


def _render_sections(manifest: Manifest, columns: Collection[str]) -> dict[str, str]:
    """Return the parts of the text that depend on the build. `update_dataset_card` finds them by their exact text."""
    splits = manifest["splits"]
    split_rows = [f"| {name} | {split['rows']:,} |" for name, split in splits.items()]
    column_rows = [f"| `{name}` | {text} |" for name, text in COLUMN_DESCRIPTIONS.items() if name in columns]
    settings = {
        "processor": manifest["processor"],
        "splits": {name: {key: split[key] for key in ("source", "built_with")} for name, split in splits.items()},
    }
    return {
        "about": (manifest["about"] or f"# {_get_title(manifest)}").replace("\r\n", "\n").strip(),
        "splits": "\n".join(["| Split | Rows |", "|---|---|", *split_rows]),
        "columns": "\n".join(["| Column | Content |", "|---|---|", *column_rows]),
        "sources": SOURCE_CREDITS[manifest["benchmark"]],
        "settings": f"```json\n{json.dumps(settings, indent=2)}\n```",
    }
