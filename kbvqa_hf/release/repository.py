"""The planned contents of one Hub repository."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from huggingface_hub import RepoCard
from huggingface_hub.utils import validate_repo_id
from yaml import YAMLError

from kbvqa_hf.release.local_paths import shorten_paths
from kbvqa_hf.utils.errors import prefix_errors
from kbvqa_hf.utils.tables import read_text

CARD_NAME = "README.md"
CARD_SEPARATOR = "<!-- `kbvqa release` writes what follows. -->"
HUB_ID_PLACEHOLDER = re.compile(r"\b[A-Z]+_OR_HUB_ID\b")
RELATIVE_LINK = re.compile(r"!?\[(?P<text>[^\]]*)\]\((?![a-z]+:|#)(?P<target>[^)\s#]+)[^)]*\)")


@dataclass(frozen=True)
class Repository:
    repo_type: Literal["model", "dataset", "space"]
    repo_id: str
    card: RepoCard
    files: Mapping[str, Path | bytes]
    """By path in the repository, without the card."""
    notes: Sequence[str] = ()
    """Messages for the owner."""
    inputs: Sequence[str] = ()
    """Noun phrases that identify what is released. A dry run replaces an earlier one that has no others."""
    optional: bool = False
    """Whether to skip the repository if the account's plan does not allow it."""

    def __post_init__(self) -> None:
        validate_repo_id(self.repo_id)

    def __str__(self) -> str:
        sizes = [len(file) if isinstance(file, bytes) else file.stat().st_size for file in self.get_files().values()]
        return f"{self.path}: {len(sizes)} files, {sum(sizes) / 1e6:,.2f} MB"

    @property
    def path(self) -> str:
        return f"{self.repo_type}s/{self.repo_id}"

    def render_card(self) -> str:
        """Return the card without local paths, or links to files that are not released."""
        card = RELATIVE_LINK.sub(
            lambda link: link[0] if link["target"] in self.files else link["text"], str(self.card)
        )
        return shorten_paths(card)

    def get_files(self) -> dict[str, Path | bytes]:
        return {**self.files, CARD_NAME: self.render_card().encode()}


def read_card[Card: RepoCard](path: Path, card_class: type[Card]) -> Card:
    with prefix_errors(f"The header of {path} is not valid", TypeError, YAMLError):
        return card_class(read_text(path).replace("\r\n", "\n"))


def validate_unique_paths(repositories: Sequence[Repository]) -> None:
    for path, count in Counter(repository.path.lower() for repository in repositories).items():
        if count > 1:
            raise ValueError(f"{count} repositories would be {path}. Give one another name, as NAME=DIRECTORY.")
