"""The documents and reference images that one user has uploaded."""

import os
import re
import shutil
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from kbvqa_hf.app.uploads import Upload
from kbvqa_hf.pipelines.kbvqa import KBVQAPipeline
from kbvqa_hf.retrieval.retriever import DocumentRetriever

# Other users wait while uploads are indexed.
MAX_PASSAGES = 2000
MAX_FILES = 200
MAX_TOTAL_BYTES = 200 * 2**20

_MISSING_IMAGE_MESSAGE = re.compile(r"the reference image '(?P<path>.+)' does not exist\.$")


class UploadedDocuments:
    """Copies `uploads` to a private directory, and indexes them. Of two with one name, the later is used.

    Attributes:
        uploads: The copies.
        skip_messages: A message for each file, page or reference image that is not used.
        passage_count: The number of passages.
        vqa: A pipeline that searches them, or None if there are none.

    Raises:
        ValueError: If the uploads are over a limit.
    """

    def __init__(self, uploads: Sequence[Upload], vqa: KBVQAPipeline) -> None:
        paths = {upload.name: upload.path for upload in uploads}
        _validate_size(paths.values())
        self._temporary_directory = TemporaryDirectory(prefix="kbvqa-documents-")
        self._directory = Path(self._temporary_directory.name)
        self._loader_messages: list[str] = []
        try:
            hidden_names = [name for name in paths if not name or name.startswith((".", "~$"))]
            self._paths = {
                name: Path(shutil.copyfile(path, self._directory / name))
                for name, path in paths.items()
                if name not in hidden_names
            }
            retriever = self._load_retriever()
            if retriever and self._move_nested_images(retriever):
                retriever = self._load_retriever()
            self.passage_count = len(retriever.passages) if retriever else 0
            self.vqa = vqa.replace(knowledge=retriever) if retriever else None
        except BaseException:
            self.delete_files()
            raise
        self.uploads = [Upload(name, path) for name, path in self._paths.items()]
        self.skip_messages = [f"Skipped the hidden or temporary file '{name}'." for name in hidden_names]
        self.skip_messages += map(self._remove_directory_name, self._loader_messages)

    def delete_files(self) -> None:
        self._temporary_directory.cleanup()

    def _load_retriever(self) -> DocumentRetriever | None:
        """Load the whole directory, so that an unreadable file is skipped and the others are used."""
        messages = self._loader_messages
        messages.clear()
        try:
            retriever = DocumentRetriever(self._directory, on_skip=messages.append, allow_external_images=False)
        except ValueError as error:
            messages.append(str(error))
            return None
        if len(retriever.passages) > MAX_PASSAGES:
            raise ValueError(
                f"The documents would have {len(retriever.passages):,} passages, over the limit of {MAX_PASSAGES:,}. "
                "For more, start the demo with --knowledge."
            )
        return retriever

    def _move_nested_images(self, retriever: DocumentRetriever) -> bool:
        """Move `a.jpg` to `images/a.jpg` if a document names it so, and return whether any file was moved.

        Browsers upload files without their directories. A name that several paths share is ambiguous, and not moved.
        """
        images = [image for passage in retriever.passages for image in passage.images]
        referenced_paths = {image for image in images if isinstance(image, Path)}
        for message in self._loader_messages:
            if match := _MISSING_IMAGE_MESSAGE.search(message):
                referenced_paths.add(Path(os.path.normpath(self._directory / match["path"].replace("\\", "/"))))
        paths_by_name = defaultdict(list)
        for path in referenced_paths:
            paths_by_name[path.name].append(path)
        has_moved = False
        for name in paths_by_name.keys() & self._paths.keys():
            [path, *other_paths] = paths_by_name[name]
            if not other_paths and self._directory in path.parent.parents and not any(map(Path.is_file, path.parents)):
                path.parent.mkdir(parents=True, exist_ok=True)
                self._paths[name] = self._paths[name].rename(path)
                has_moved = True
        return has_moved

    def _remove_directory_name(self, message: str) -> str:
        return message.replace(f"{self._directory}{os.sep}", "").replace(str(self._directory), "this upload")


def _validate_size(paths: Collection[Path]) -> None:
    if len(paths) > MAX_FILES:
        raise ValueError(f"That would make {len(paths):,} files, over the limit of {MAX_FILES}.")
    if sum(path.stat().st_size for path in paths) > MAX_TOTAL_BYTES:
        raise ValueError(f"The files together would be over the limit of {MAX_TOTAL_BYTES >> 20} MB.")
