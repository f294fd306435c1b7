"""The metrics and the demo as Spaces. Each includes its source, so neither needs kbvqa-hf installed."""

import re
from collections.abc import Iterable
from functools import cache
from importlib import metadata
from pathlib import Path

from huggingface_hub import SpaceCard, SpaceCardData
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from kbvqa_hf.release.repository import CARD_NAME, Repository, read_card
from kbvqa_hf.utils.templates import render_template

PACKAGE_DIRECTORY = Path(__file__).parent.parent
PACKAGE_IMPORT = re.compile(r"(?m)^(?P<indent> *)from kbvqa_hf\.(?P<module>(?:\w+\.)*(?P<base_name>\w+)) import")
IMPORTED_PACKAGE = re.compile(r"(?m)^ *(?:import (\w+)|from (\w+)[\w.]* import)")
DEPENDENCY_LISTING = """

# `evaluate` downloads only the modules that this file names. It parses these lines, which need not run.
_FILES = '''
{lines}
'''
"""
DEMO_SCRIPT = """import sys

from kbvqa_hf.cli.main import main

sys.exit(main({arguments!r}))
"""


def build_metric_repository(name: str, namespace: str) -> Repository:
    """Return the metric `name` as a static Space, which is where `evaluate.load` looks for it."""
    repo_id = f"{namespace}/{name}"
    sources = flatten_sources(f"metrics.{name}")
    requirements = _find_imported_requirements("\n".join(sources.values()))
    imports = [f"from .{module} import *" for module in sources if module != name]
    sources[name] += DEPENDENCY_LISTING.format(lines="\n".join(imports))
    card = read_card(_find_metric_card(name), SpaceCard)
    card.data["sdk"] = "static"
    card.text = card.text.replace(f'"evaluate_metrics/{name}"', f'"{repo_id}"')
    card.text += "\nThis copy needs only the packages in `requirements.txt`.\n"
    files = {f"{module}.py": source for module, source in sources.items()}
    files["requirements.txt"] = _format_requirements(requirements)
    files["index.html"] = render_template("release_metric.html", repo_id=repo_id)
    return Repository("space", repo_id, card, {path: text.encode() for path, text in files.items()})


def flatten_sources(root_module: str) -> dict[str, str]:
    """Return the source of a module and of the package's modules that it imports, rewritten for one directory."""
    modules, sources = [root_module], {}
    for module in modules:
        base_name = module.rpartition(".")[2]
        if base_name in sources:
            raise ValueError(f"{root_module} imports two modules named {base_name}. Rename one.")
        source = PACKAGE_DIRECTORY.joinpath(*module.split(".")).with_suffix(".py").read_text(encoding="utf-8")
        imported_modules = dict.fromkeys(match["module"] for match in PACKAGE_IMPORT.finditer(source))
        modules += [name for name in imported_modules if name not in modules]
        sources[base_name] = PACKAGE_IMPORT.sub(r"\g<indent>from .\g<base_name> import", source)
    return sources


def build_demo_repository(repo_id: str, model_id: str | None = None, optional: bool = False) -> Repository:
    """Return the web demo as a Gradio Space that runs `model_id`, or else the package's own checkpoint."""
    requirements = _get_requirements("app")
    [gradio_specifier] = next(requirement.specifier for requirement in requirements if requirement.name == "gradio")
    header = SpaceCardData(
        title="Knowledge-based VQA",
        sdk="gradio",
        sdk_version=gradio_specifier.version,
        python_version="3.14",
        app_file="app.py",
        license="apache-2.0",
        tags=["kb-vqa"],
    )
    card = SpaceCard(render_template("release_demo.md", header=header.to_yaml()))
    files: dict[str, Path | bytes] = {}
    for path in sorted(PACKAGE_DIRECTORY.rglob("*")):
        relative_path = path.relative_to(PACKAGE_DIRECTORY.parent)
        if path.is_file() and not any(part.startswith(".") or part == "__pycache__" for part in relative_path.parts):
            files[relative_path.as_posix()] = path
    arguments = ["app", "--host", "0.0.0.0", *(["--model", model_id] if model_id else [])]
    files["app.py"] = DEMO_SCRIPT.format(arguments=arguments).encode()
    files["requirements.txt"] = _format_requirements(requirements).encode()
    notes = [f"While {model_id} is private, give this Space a read token as its secret HF_TOKEN."] if model_id else []
    return Repository("space", repo_id, card, files, notes, optional=optional)


def _find_metric_card(name: str) -> Path:
    for root in (PACKAGE_DIRECTORY.parent, Path()):
        if (path := root / "evaluate_metrics" / name / CARD_NAME).is_file():
            return path
    raise FileNotFoundError("The metrics' cards are in evaluate_metrics/. Release them from a checkout of kbvqa-hf.")


def _get_requirements(extra: str) -> list[Requirement]:
    """Return the package's requirements with `extra`, as they apply on a Space."""
    environment = {"extra": extra, "platform_machine": "x86_64"}
    requirements = map(Requirement, metadata.requires("kbvqa-hf") or [])
    return [item for item in requirements if not item.marker or item.marker.evaluate(environment)]


def _find_imported_requirements(source: str) -> list[Requirement]:
    packages = {plain or qualified for plain, qualified in IMPORTED_PACKAGE.findall(source)}
    names = {canonicalize_name(name) for package in packages for name in _get_distributions().get(package, [])}
    declared = {canonicalize_name(requirement.name): requirement for requirement in _get_requirements("dev")}
    return [declared.get(name) or Requirement(name) for name in names]


def _format_requirements(requirements: Iterable[Requirement]) -> str:
    lines = set()
    for requirement in requirements:
        extras = f"[{','.join(sorted(requirement.extras))}]" if requirement.extras else ""
        lines.add(f"{requirement.name}{extras}{requirement.specifier}\n")
    return "".join(sorted(lines))


_get_distributions = cache(metadata.packages_distributions)
