"""An ablation's YAML file: the questions, and the variants under which they are answered."""

import re
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

import yaml

from kbvqa_hf.configuration import validate_count
from kbvqa_hf.data.benchmarks import BENCHMARKS
from kbvqa_hf.data.questions import Questions
from kbvqa_hf.data.sources import DataSource, open_questions, resolve_source
from kbvqa_hf.metrics.protocols import get_protocol
from kbvqa_hf.utils.errors import prefix_errors
from kbvqa_hf.utils.tables import read_text

SELECTION_KEYS = ("source", "config", "split", "image_directory", "limit", "skip_missing")
VARIANT_AXIS = "variant"
"""The name of the axis that a table's `variants` form."""


@dataclass(frozen=True)
class QuestionSource:
    """The arguments of `open_questions`."""

    name: str
    source: str | None = None
    config: str | None = None
    split: str | None = None
    image_directory: str | None = None
    limit: int | None = None
    skip_missing: bool = False

    @property
    def path(self) -> Path:
        """`name` as an absolute path, which identifies the source even if it is a benchmark or a Hub id."""
        return Path(self.name).expanduser().resolve()

    @cached_property
    def data_source(self) -> DataSource:
        return resolve_source(self.name, source=self.source, config=self.config)

    @cached_property
    def questions(self) -> Questions:
        return open_questions(self.name, **{key: getattr(self, key) for key in SELECTION_KEYS})

    def to_dict(self) -> dict[str, Any]:
        return {"name": self.name} | {key: getattr(self, key) for key in SELECTION_KEYS}


@dataclass(frozen=True, eq=False)
class Variant:
    labels: dict[str, str]
    """Its label on each axis of its table."""
    settings: dict[str, Any]

    @property
    def name(self) -> str:
        return ", ".join(self.labels.values())


@dataclass(frozen=True)
class Comparison:
    """The variants of one table."""

    name: str
    variants: tuple[Variant, ...]
    baseline: Variant


@dataclass(frozen=True)
class Ablation:
    path: Path
    sources: tuple[QuestionSource, ...]
    comparisons: tuple[Comparison, ...]
    protocol: str | None
    """None selects it for each source, as `kbvqa score` does."""
    multiple_choice: bool


class _StrictLoader(yaml.SafeLoader):
    """Rejects a repeated key, and keeps keys as text: YAML reads the key `off` as False."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = {}
        for key_node, value_node in node.value:
            if (key := str(key_node.value)) in mapping:
                raise ValueError(f"line {key_node.start_mark.line + 1}: {key!r} appears twice. Rename one.")
            mapping[key] = self.construct_object(value_node, deep=True)
        return mapping


def read_ablation(path: str | Path, settings: Mapping[str, Any] | None = None, **overrides: Any) -> Ablation:
    """Parse and validate an ablation file.

    Args:
        path: The YAML file.
        settings: Overrides of the file's shared `settings`.
        **overrides: Overrides of its other entries, such as `limit`.

    Raises:
        FileNotFoundError: If `path` is not a file.
        ValueError: If the file is malformed. The message says where.
    """
    path = Path(path).expanduser()
    if not path.is_file():
        raise FileNotFoundError(f"{path} is not a file. Pass a YAML file, such as benchmarks/ablations/default.yaml.")
    text = read_text(path)
    with locate_errors(path):
        known_keys = ("questions", *SELECTION_KEYS, "protocol", "multiple_choice", "settings", "tables")
        document = _parse_mapping(yaml.load(text, _StrictLoader), "The file", known_keys) | overrides
        selection = {key: document[key] for key in SELECTION_KEYS if key in document}
        selection_overrides = {key: overrides[key] for key in SELECTION_KEYS if key in overrides}
        entries = document.get("questions") or []
        entries = entries if isinstance(entries, list) else [entries]
        sources = tuple(_parse_source(entry, selection, selection_overrides) for entry in entries)
        if not sources or not document.get("tables"):
            raise ValueError("It needs `tables`, and `questions` in the file or as `questions=`.")
        if len({(source.path, source.config, source.split) for source in sources}) < len(sources):
            raise ValueError("`questions` names one source twice, so its questions would count twice.")
        if protocol := str(document.get("protocol") or "") or None:
            get_protocol(protocol)
        if not isinstance(multiple_choice := document.get("multiple_choice", True), bool):
            raise ValueError(f"`multiple_choice` is true or false, not {multiple_choice!r}.")
        shared_settings = _parse_mapping(document.get("settings"), "`settings`") | dict(settings or {})
        example_selection = selection | {"split": "train", "limit": None}
        comparisons = []
        for name, entry in _parse_mapping(document["tables"], "`tables`").items():
            with locate_errors(f"table {name}"):
                comparisons.append(_parse_comparison(name, entry, shared_settings, example_selection))
    return Ablation(path, sources, tuple(comparisons), protocol, multiple_choice)


def locate_errors(location: object) -> AbstractContextManager[None]:
    """Prefix errors with their location in the file. A value of the wrong type surfaces as a TypeError."""
    return prefix_errors(location, TypeError, OSError, yaml.YAMLError)


def _parse_comparison(
    name: str, entry: object, shared_settings: dict[str, Any], example_selection: dict[str, Any]
) -> Comparison:
    if not re.fullmatch(r"\w[\w-]*", name) or name.lower() == "seconds_a_question":
        raise ValueError("Its name is used in file names, so use only letters, digits, _ and -, and no reserved name.")
    table = _parse_mapping(entry, "A table", ("settings", "variants", "grid", "baseline"))
    axes = {VARIANT_AXIS: _parse_mapping(table["variants"], "`variants`")} if "variants" in table else {}
    axes |= _parse_mapping(table.get("grid"), "`grid`")
    if not axes:
        raise ValueError("It needs `variants`, a `grid`, or both.")
    variants = []
    for point in product(*(_parse_axis(axis, values).items() for axis, values in axes.items())):
        settings = shared_settings | _parse_mapping(table.get("settings"), "`settings`")
        for _, axis_settings in point:
            settings |= axis_settings
        settings = {key: None if str(value).lower() == "none" else value for key, value in settings.items()}
        if settings.get("examples") is not None:
            settings["examples"] = _parse_source(settings["examples"], example_selection, {})
            if settings["examples"].split != "train":
                raise ValueError("`examples` come from the train split. Remove their `split`.")
        variants.append(Variant({axis: label for axis, (label, _) in zip(axes, point, strict=True)}, settings))
    variant_by_name = {variant.name: variant for variant in variants}
    if (baseline := _format_label(table.get("baseline", variants[0].name))) not in variant_by_name:
        raise ValueError(f"`baseline` is one of its rows ({'; '.join(variant_by_name)}), not {baseline!r}.")
    return Comparison(name, tuple(variants), variant_by_name[baseline])


def _parse_axis(name: str, values: object) -> dict[str, dict[str, Any]]:
    """Return the settings of each label on an axis."""
    if not values or not isinstance(values, list | dict):
        raise ValueError(f"`{name}` is a list of that setting's values, or names with settings, not {values!r:.60}.")
    if isinstance(values, dict):
        return {label: _parse_mapping(settings, f"`{label}`") for label, settings in values.items()}
    return {_format_label(value): {name: value} for value in values}


def _format_label(value: object) -> str:
    if isinstance(value, list):
        return " + ".join(map(_format_label, value)) or "none"
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


def _parse_source(entry: object, defaults: dict[str, Any], overrides: dict[str, Any]) -> QuestionSource:
    entry = {"name": entry} if isinstance(entry, str) else entry
    values = _parse_mapping(entry, "A source of questions", ("name", *SELECTION_KEYS))
    if not isinstance(values.get("name"), str):
        raise ValueError(f"A source of questions needs a `name`, such as okvqa or a directory: {entry!r:.80}.")
    options = defaults | values | overrides
    # The shared `source` applies only to benchmarks, and the shared `config` only to the other sources.
    inapplicable_key = "config" if values["name"] in BENCHMARKS else "source"
    options[inapplicable_key] = values.get(inapplicable_key)
    if options.get("limit") is not None:
        validate_count("limit", options["limit"])
    return QuestionSource(**options)


def _parse_mapping(value: object, description: str, known_keys: Collection[str] = ()) -> dict[str, Any]:
    if not isinstance(value, dict | None):
        raise ValueError(f"{description} holds `name: value` entries, not {value!r:.60}.")
    if value and known_keys and (unknown_keys := value.keys() - set(known_keys)):
        raise ValueError(f"{description} has no entry `{min(unknown_keys)}`. It takes {', '.join(known_keys)}.")
    return dict(value or {})
