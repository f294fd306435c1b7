"""COCO's images: in directories, in their zip files, or downloaded individually."""

import zipfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path, PurePosixPath

from tqdm.auto import tqdm

from kbvqa_hf.data import downloads
from kbvqa_hf.data.benchmarks import find_path

BASE_URL = "https://s3.amazonaws.com/images.cocodataset.org/"
"""The bucket behind images.cocodataset.org, a host name that has no valid certificate."""
DOWNLOAD_THREADS = 8

type ImageFile = Path | zipfile.Path


def find_images(directory: Path, names: Sequence[str]) -> list[ImageFile | None]:
    """Return the file of each of `names`, such as "val2017/000000000139.jpg", under `directory`, or None."""
    files: dict[str, ImageFile] = {}
    for subset in {name.partition("/")[0] for name in names}:
        if archive_path := find_path(directory, f"{subset}.zip"):
            try:
                root = zipfile.Path(archive_path)
            except zipfile.BadZipFile:
                raise ValueError(
                    f"{archive_path} is corrupt or incomplete. Delete it, or download it again."
                ) from None
            files |= {f"{subset}/{PurePosixPath(member).name}": root / member for member in root.root.namelist()}
        if subset_directory := find_path(directory, subset):
            if (subset_directory / subset).is_dir():  # Windows extracts a zip file into a directory of its name.
                subset_directory /= subset
            files |= {f"{subset}/{path.name}": path for path in subset_directory.iterdir()}
    for name in names:
        if name not in files and (path := directory / PurePosixPath(name).name).is_file():
            files[name] = path
    return [files.get(name) for name in names]


def download_images(names: Sequence[str]) -> list[ImageFile | None]:
    """Download the images that are not cached, and return each file or None. The zip files are ten times as large."""
    directory = downloads.get_download_directory()

    def download_image(name: str) -> None:
        with suppress(FileNotFoundError):
            downloads.download_file(BASE_URL + name, directory / name)

    if missing_names := [name for name in dict.fromkeys(names) if not (directory / name).exists()]:
        with ThreadPoolExecutor(DOWNLOAD_THREADS) as executor:
            results = executor.map(download_image, missing_names, buffersize=4 * DOWNLOAD_THREADS)
            list(tqdm(results, "Downloading images", len(missing_names), unit="image"))
    return [directory / name if (directory / name).exists() else None for name in names]
