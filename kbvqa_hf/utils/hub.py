"""Options for the Hugging Face Hub, and the pinned revisions of the default models."""

import hashlib
import os
import tempfile
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

PINNED_REVISIONS: Mapping[str, str] = {
    "HuggingFaceTB/SmolLM2-1.7B-Instruct": "31b70e2e869a7173562077fd711b654946d38674",
    "HuggingFaceTB/SmolVLM-500M-Instruct": "753c1752602b5e739af7a7fa6947a635051897a3",
    "facebook/detr-resnet-50": "1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b",
    "sentence-transformers/all-MiniLM-L6-v2": "1110a243fdf4706b3f48f1d95db1a4f5529b4d41",
    "google/siglip2-base-patch16-224": "75de2d55ec2d0b4efc50b3e9ad70dba96a7b2fa2",
    "cross-encoder/ms-marco-MiniLM-L6-v2": "233902d25c440f23af6f7d6e94d2946bac0bee0a",
}
"""The commits that the shipped adapter and calibration were made with."""
MODEL_FILES = ("config.json", "model.safetensors")
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")
PINNED_FILES: Mapping[str, tuple[str, ...]] = {
    "HuggingFaceTB/SmolLM2-1.7B-Instruct": (*MODEL_FILES, *TOKENIZER_FILES, "generation_config.json"),
    "HuggingFaceTB/SmolVLM-500M-Instruct": (
        *MODEL_FILES, *TOKENIZER_FILES, "generation_config.json", "preprocessor_config.json", "processor_config.json",
        "chat_template.json",
    ),
    "facebook/detr-resnet-50": (*MODEL_FILES, "preprocessor_config.json"),
    "sentence-transformers/all-MiniLM-L6-v2": (*MODEL_FILES, *TOKENIZER_FILES),
    "google/siglip2-base-patch16-224": (*MODEL_FILES, *TOKENIZER_FILES, "preprocessor_config.json"),
    "cross-encoder/ms-marco-MiniLM-L6-v2": (*MODEL_FILES, *TOKENIZER_FILES),
}  # fmt: skip
"""The files that each pinned model loads. Once they are cached, it loads with `local_files_only`, since transformers
would otherwise ask the Hub for optional files on every start."""


@dataclass(frozen=True)
class HubOptions:
    """How every model of a pipeline is downloaded. `revisions` maps a model id to a branch, tag or commit."""

    token: str | bool | None = field(default=None, repr=False)
    cache_dir: str | os.PathLike[str] | None = None
    local_files_only: bool = False
    force_download: bool = False
    revisions: Mapping[str, str] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        if not isinstance(self.revisions, Mapping):
            raise ValueError(f"`revisions=` maps model ids to branches, tags or commits, not {self.revisions!r}.")

    @classmethod
    def pop_from(cls, kwargs: MutableMapping[str, Any]) -> HubOptions:
        """Remove the keywords that name a field from `kwargs`, and return them as options."""
        values = {name: kwargs.pop(name, None) for name in cls.__dataclass_fields__}
        return cls(**{name: value for name, value in values.items() if value is not None})

    def merge(self, other: HubOptions) -> HubOptions:
        """Return these options, with those that `other` sets in their place."""
        changes = {name: value for name, value in vars(other).items() if value != getattr(DEFAULT_HUB_OPTIONS, name)}
        changes["revisions"] = {**self.revisions, **other.revisions}
        return replace(self, **changes)

    def get_kwargs(self, model_id: str, **overrides: str | None) -> dict[str, Any]:
        """Return the keywords of `from_pretrained` for `model_id`. `overrides` are `revision` and `subfolder`."""
        kwargs = {
            "token": self.token,
            "cache_dir": self.cache_dir,
            "local_files_only": self.local_files_only,
            "force_download": self.force_download,
            "revision": self.revisions.get(model_id) or PINNED_REVISIONS.get(model_id),
        }
        kwargs |= {name: value for name, value in overrides.items() if value}
        if kwargs["revision"] == PINNED_REVISIONS.get(model_id) and self._has_pinned_files(model_id):
            kwargs["local_files_only"] = True
        return kwargs

    def _has_pinned_files(self, model_id: str) -> bool:
        from huggingface_hub import try_to_load_from_cache

        if self.force_download or model_id not in PINNED_FILES:
            return False
        location = Path(self.cache_dir).expanduser() if self.cache_dir else None, PINNED_REVISIONS[model_id]
        return all(
            isinstance(try_to_load_from_cache(model_id, name, *location), str) for name in PINNED_FILES[model_id]
        )


DEFAULT_HUB_OPTIONS = HubOptions()


def resolve_hub_kwargs(model_id: str, hub_kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Resolve the revision in one request, so that all files are of one commit and cached files need no request."""
    from transformers.utils.hub import resolve_revision

    connection = {name: hub_kwargs[name] for name in ("token", "local_files_only", "cache_dir")}
    return {**hub_kwargs, "revision": resolve_revision(model_id, hub_kwargs["revision"], **connection)}


def find_optional_file(model_id: str, file_name: str, **hub_kwargs: Any) -> Path | None:
    """Return the local path of a file of a model directory or repository, or None if there is no such file."""
    from transformers.utils import cached_file

    path = cached_file(model_id, file_name, _raise_exceptions_for_missing_entries=False, **hub_kwargs)
    return Path(path) if path else None


def get_revision(model_id: str, file_name: str = "config.json", **hub_kwargs: Any) -> str:
    """Return a Hub model's commit, or a digest of a local model's file names, sizes and times. Reads no weights."""
    path = Path(model_id, hub_kwargs.get("subfolder") or "")
    if not Path(model_id).exists():
        from transformers.utils import cached_file

        parts = Path(cached_file(model_id, file_name, **hub_kwargs)).parts
        return parts[-2 - len(Path(hub_kwargs.get("subfolder") or "").parts)]
    files = sorted(file for file in path.iterdir() if file.is_file()) if path.is_dir() else [path]
    listing = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    return hashlib.sha256(repr(listing).encode()).hexdigest()[:40]


def is_local_model(model_id: str, base_directory: Path | None = None) -> bool:
    """Return whether `model_id` is a path. A relative one may also start from any parent of `base_directory`."""
    from huggingface_hub.errors import HFValidationError
    from huggingface_hub.utils import validate_repo_id

    try:
        validate_repo_id(model_id)
    except HFValidationError:
        return True
    if is_yolo_id(model_id):
        return "/" in model_id
    parents = base_directory.resolve().parents if base_directory else ()
    return any((base / model_id).is_dir() for base in (Path(), *parents))


def is_yolo_id(model_id: str) -> bool:
    """Return whether `model_id` names ultralytics weights or an ultralytics architecture, and not a Hub model."""
    return model_id.lower().endswith((".pt", ".yaml", ".yml"))


def push_files(
    write: Callable[[Path], None],
    repo_id: str,
    *,
    keeps_card: bool = False,
    private: bool | None = None,
    token: str | bool | None = None,
    tags: Sequence[str] | None = None,
    revision: str | None = None,
    **commit_kwargs: Any,
) -> str:
    """Upload the files that `write` puts in a directory, as one commit, and return the commit's URL.

    Args:
        write: Fills an empty directory. It must write a `README.md`.
        repo_id: A model repository, which is created if necessary.
        keeps_card: Leave the repository's own card in place if it has one.
        private: The visibility of a new repository.
        token: A token with write access.
        tags: More tags for the card.
        revision: The branch, which is created if necessary.
        **commit_kwargs: `commit_message`, `commit_description`, `create_pr` and `delete_patterns`.
    """
    from huggingface_hub import HfApi, ModelCard

    api = HfApi(token=token)
    with tempfile.TemporaryDirectory() as directory:
        write(Path(directory))
        card_path = Path(directory, "README.md")
        if tags:
            card = ModelCard.load(card_path)
            card.data.tags = list(dict.fromkeys([*(card.data.tags or []), *tags]))
            card.save(card_path)
        repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
        if revision and not revision.startswith("refs/pr"):
            api.create_branch(repo_id, branch=revision, exist_ok=True)
        if keeps_card and api.file_exists(repo_id, card_path.name, revision=revision):
            card_path.unlink()
        return api.upload_folder(repo_id=repo_id, folder_path=directory, revision=revision, **commit_kwargs)
