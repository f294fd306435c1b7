"""Pushing repositories to the Hub. All are validated before the first is created, and each is one commit."""

from collections.abc import Iterator, Sequence
from http import HTTPStatus

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, RepoCard, get_token
from huggingface_hub.errors import HfHubHTTPError, RepositoryNotFoundError

from kbvqa_hf import __version__
from kbvqa_hf.release.repository import Repository
from kbvqa_hf.utils.errors import prefix_errors

HUB_FILES = {".gitattributes"}
PAID_PLAN_MESSAGE = "the Hub requires a paid plan for a Gradio Space"


def push_repositories(
    repositories: Sequence[Repository], public: bool = False, replace: bool = False
) -> Iterator[tuple[Repository, str | None]]:
    """Create the repositories, and commit their files.

    Args:
        repositories: What to push.
        public: The visibility of new repositories. An existing one must already have it.
        replace: Whether to replace the files of existing repositories.

    Yields:
        Each repository with its URL, or with None if it is optional and needs a paid plan.

    Raises:
        PermissionError: If there is no token, or a repository that is not optional needs a paid plan.
        FileExistsError: If a repository exists and `replace` is False.
        ValueError: If the Hub rejects a card, or a repository's visibility differs from `public`.
    """
    if not get_token():
        raise PermissionError("You are not logged in to the Hub. Run `hf auth login`, or preview with `dry_run=True`.")
    api = HfApi()
    new_repositories = [repository for repository in repositories if not _validate(api, repository, public, replace)]
    # The Hub may refuse a Gradio Space, so that is created while there is nothing to undo.
    new_repositories.sort(key=lambda repository: repository.card.data.get("sdk") != "gradio")
    skipped_paths = {repository.path for repository in new_repositories if not _create(api, repository, public)}
    for repository in repositories:
        yield repository, None if repository.path in skipped_paths else _commit(api, repository, public)


def _validate(api: HfApi, repository: Repository, public: bool, replace: bool) -> bool:
    """Raise if `repository` cannot be pushed, and return whether it exists."""
    with prefix_errors(f"The Hub refuses the card of {repository.path}"):
        RepoCard(repository.render_card()).validate(repository.repo_type)
    try:
        info = api.repo_info(repository.repo_id, repo_type=repository.repo_type)
    except RepositoryNotFoundError:
        return False
    if not replace:
        raise FileExistsError(
            f"{repository.path} exists. Pass `replace=True` to replace its files, or choose another name."
        )
    _validate_visibility(repository, info.private, public)
    return True


def _validate_visibility(repository: Repository, private: bool | None, public: bool) -> None:
    # The visibility is never changed: making a repository public would also publish its history.
    if bool(private) == public:
        state, action = ("private", "Omit") if private else ("public", "Pass")
        raise ValueError(f"{repository.path} is {state}. {action} `public=True`, or change its settings on the Hub.")


def _create(api: HfApi, repository: Repository, public: bool) -> bool:
    """Create `repository`, and return False if it is optional and needs a paid plan."""
    sdk = repository.card.data.get("sdk") if repository.repo_type == "space" else None
    try:
        api.create_repo(repository.repo_id, repo_type=repository.repo_type, private=not public, space_sdk=sdk)
    except HfHubHTTPError as error:
        if error.response.status_code != HTTPStatus.PAYMENT_REQUIRED or sdk != "gradio":
            raise
        if not repository.optional:
            raise PermissionError(
                f"Cannot create {repository.path}: {PAID_PLAN_MESSAGE}. Nothing was pushed."
            ) from error
        return False
    return True


def _commit(api: HfApi, repository: Repository, public: bool) -> str:
    # Earlier uploads can take hours, in which the visibility may change.
    info = api.repo_info(repository.repo_id, repo_type=repository.repo_type)
    _validate_visibility(repository, info.private, public)
    files = repository.get_files()
    existing_names = set(api.list_repo_files(repository.repo_id, repo_type=repository.repo_type))
    operations: list[CommitOperationAdd | CommitOperationDelete] = [
        *(CommitOperationDelete(name) for name in sorted(existing_names - files.keys() - HUB_FILES)),
        *(CommitOperationAdd(name, file) for name, file in files.items()),
    ]
    message = f"Release with kbvqa-hf {__version__}"
    commit = api.create_commit(repository.repo_id, operations, repo_type=repository.repo_type, commit_message=message)
    return commit.commit_url.partition("/commit/")[0]
