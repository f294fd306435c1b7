"""Resumable downloads of the benchmarks' files."""

from pathlib import Path

import httpx2
from filelock import FileLock
from huggingface_hub import cached_assets_path, constants
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.file_download import http_get
from tqdm.auto import tqdm

from kbvqa_hf.data.benchmarks import BENCHMARKS, get_archive_name, get_split_files

MAX_ATTEMPTS = 4
"""For error statuses. `http_get` itself retries a dropped connection."""


class _DisabledProgressBar(tqdm):
    def __init__(self, **kwargs: object) -> None:
        super().__init__(disable=True)


def get_download_directory() -> Path:
    """Return the directory of the downloads. It is beside the Hub's cache, so HF_HOME moves both."""
    return cached_assets_path("kbvqa-hf", "benchmarks", "downloads")


def download_annotations(name: str, split: str) -> Path:
    """Download the archives of a benchmark's split, and return the directory that holds them."""
    directory = get_download_directory()
    for archive_name in map(get_archive_name, get_split_files(name, split)):
        download_file(BENCHMARKS[name].base_url + archive_name, directory / archive_name)
    return directory


def download_file(url: str, path: Path) -> None:
    """Download `url` unless `path` exists. `path` appears only when it is complete.

    Raises:
        FileNotFoundError: If the server answers 404.
        ConnectionError: If the download fails, or HF_HUB_OFFLINE is set.
    """
    if path.exists():
        return
    if constants.HF_HUB_OFFLINE:
        raise ConnectionError(f"{url} is needed, but HF_HUB_OFFLINE is set. Unset it, or pass `source=`.")
    path.parent.mkdir(parents=True, exist_ok=True)
    partial_path = path.with_name(f"{path.name}.part")
    with FileLock(f"{partial_path}.lock"):
        for attempt in range(1, MAX_ATTEMPTS + 1):
            if path.exists():
                return
            try:
                _resume_download(url, partial_path)
                partial_path.replace(path)
            except httpx2.HTTPError as error:
                status_code = error.response.status_code if isinstance(error, HfHubHTTPError) else None
                if status_code in (httpx2.codes.NOT_FOUND, httpx2.codes.RANGE_NOT_SATISFIABLE):
                    partial_path.unlink()
                if status_code == httpx2.codes.NOT_FOUND:
                    raise FileNotFoundError(f"{url} does not exist.") from None
                if status_code is None or attempt == MAX_ATTEMPTS:
                    raise ConnectionError(
                        f"Cannot download {url} ({error or type(error).__name__}). Run the same command again to "
                        "resume, or download the files yourself and pass `source=`."
                    ) from error


def _resume_download(url: str, partial_path: Path) -> None:
    with partial_path.open("a+b") as file:
        # `http_get` adds no token to these headers. Byte ranges count the encoded bytes, so compression is off.
        headers = {"Accept-Encoding": "identity"}
        http_get(url, file, resume_size=file.tell(), headers=headers, tqdm_class=_DisabledProgressBar)
        file.seek(0)
        is_web_page = file.read(256).lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<")  # No archive or JPEG starts so.
    if is_web_page:
        partial_path.unlink()
        raise ConnectionError(f"{url} returned a web page, not the file. Check for a proxy or a login page.")
