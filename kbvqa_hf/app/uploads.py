"""Uploaded files: requests may name no other file, and only images are served back."""

import io
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path, PureWindowsPath
from typing import Any, Self

from gradio.utils import get_upload_folder
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kbvqa_hf.app.thumbnails import encode_jpeg
from kbvqa_hf.utils.images import DecodedImage, ImageLoadError, load_image

UPLOAD_TTL_SECONDS = 3600
MAX_PREVIEW_SIDE = 1024
NOT_AN_UPLOAD_MESSAGE = "Only uploaded files are read."


@dataclass(frozen=True)
class Upload:
    name: str
    """The file's name on the user's machine. Gradio removes characters from the name in `path`."""
    path: Path

    @classmethod
    def from_file_data(cls, file_data: Mapping[str, Any]) -> Self:
        """Convert the value of a Gradio component that was not preprocessed."""
        return cls(PureWindowsPath(file_data.get("orig_name") or file_data["path"]).name, Path(file_data["path"]))

    def load_image(self) -> DecodedImage:
        """Decode the file. An error gives `name`, and no path on the server."""
        if not self.path.is_file():
            raise ValueError(f"The image '{self.name}' has expired. Upload it again.")
        return decode_upload(self.path.read_bytes(), self.name)


def decode_upload(data: bytes, name: str) -> DecodedImage:
    """Decode `data`. `name` appears in errors, and is never opened."""
    file = io.BytesIO(data)
    file.name = name
    return load_image(file)


def create_error_response(message: str, status: HTTPStatus) -> Response:
    return JSONResponse({"error": message}, status)


def create_preview_routes() -> list[Route]:
    """Return replacements for Gradio's file routes, which would also serve documents and fetch URLs."""
    return [Route(f"/gradio_api/file{separator}{{path:path}}", _serve_preview) for separator in "=/"]


def _serve_preview(request: Request) -> Response:
    """Return an uploaded image as a JPEG, since most browsers cannot display HEIC or TIFF."""
    if not _is_upload_path(path := request.path_params["path"]):
        return create_error_response(NOT_AN_UPLOAD_MESSAGE, HTTPStatus.FORBIDDEN)
    try:
        image = load_image(Path(path)).image
    except ImageLoadError:
        return create_error_response("There is no such image.", HTTPStatus.NOT_FOUND)
    return Response(encode_jpeg(image, MAX_PREVIEW_SIDE), media_type="image/jpeg")


class UploadsOnlyMiddleware:
    """Rejects a body over `max_body_bytes`, and one with a `path` that is not an upload, which Gradio would fetch."""

    def __init__(self, app: ASGIApp, max_body_bytes: int) -> None:
        self.app, self.max_body_bytes = app, max_body_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        body = bytearray()
        message: Message = {"more_body": True}
        while message.get("more_body"):
            message = await receive()
            body += message.get("body", b"")
            if len(body) > self.max_body_bytes:
                reason = f"The request is over the limit of {self.max_body_bytes / 2**20:g} MB."
                return await create_error_response(reason, HTTPStatus.CONTENT_TOO_LARGE)(scope, receive, send)
        if not all(map(_is_upload_path, _iter_paths(_parse_json(body)))):
            return await create_error_response(NOT_AN_UPLOAD_MESSAGE, HTTPStatus.FORBIDDEN)(scope, receive, send)
        buffered_messages: list[Message] = [{"type": "http.request", "body": bytes(body)}]

        async def replay_body() -> Message:
            return buffered_messages.pop() if buffered_messages else await receive()

        return await self.app(scope, replay_body, send)


def _parse_json(body: bytearray) -> object:
    try:
        return json.loads(body)
    except ValueError:
        return None


def _iter_paths(value: object) -> Iterator[object]:
    if isinstance(value, dict) and value.get("path") is not None:
        yield value["path"]
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iter_paths(item)


def _is_upload_path(path: object) -> bool:
    if not isinstance(path, str) or "://" in path or "\0" in path:
        return False
    directory = Path(get_upload_folder())
    # Compared as text first: on Windows, resolving a network path contacts its host.
    has_prefix = Path(path).is_relative_to(directory) or Path(path).is_relative_to(directory.resolve())
    return has_prefix and Path(path).resolve().is_relative_to(directory.resolve())
