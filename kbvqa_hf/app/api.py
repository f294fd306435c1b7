"""`POST /api/ask`: an uploaded image and a question in, the pipeline's JSON out."""

from http import HTTPStatus
from typing import Any

from pydantic import BaseModel, ValidationError
from starlette.datastructures import FormData, UploadFile
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from kbvqa_hf.app.uploads import create_error_response, decode_upload
from kbvqa_hf.app.work_queue import JobError, WorkQueue
from kbvqa_hf.pipelines.kbvqa import Answer, KBVQAPipeline

USAGE = 'Send multipart/form-data, as in: curl -F image=@cat.jpg -F question="What is this?" URL'


class AskForm(BaseModel, extra="forbid"):
    """The text fields. The pipeline validates their values, and has the defaults."""

    question: str
    search_text: str | None = None
    choices: list[str] | None = None
    top_k: int | None = None
    effort: str | None = None
    explain: bool | None = None
    return_evidence: bool | None = None


def create_ask_route(vqa: KBVQAPipeline, work_queue: WorkQueue, max_upload_bytes: int) -> Route:
    """Return the route. It answers with `vqa` as it is, so no user's uploaded documents are searched."""

    def answer_question(image_data: bytes, image_name: str, form: AskForm) -> list[Answer]:
        image = decode_upload(image_data, image_name)
        row = {"image": image, "question": form.question, "search_text": form.search_text}
        return vqa(row, **form.model_dump(exclude={"question", "search_text"}, exclude_none=True))

    async def handle_request(request: Request) -> Response:
        try:
            async with request.form() as fields:
                image, form = _get_image(fields, max_upload_bytes), _parse_form(fields)
                image_data = await image.read()
            return JSONResponse(await work_queue.run_job(answer_question, image_data, image.filename or "", form))
        except HTTPException as error:
            return create_error_response(error.detail, HTTPStatus(error.status_code))
        except JobError as error:
            return create_error_response(str(error), error.status)

    return Route("/api/ask", handle_request, methods=["POST"])


def _get_image(fields: FormData, max_upload_bytes: int) -> UploadFile:
    match fields.getlist("image"):
        case [UploadFile() as image] if (image.size or 0) > max_upload_bytes:
            message = f"`image` is over the limit of {max_upload_bytes / 2**20:g} MB."
            raise HTTPException(HTTPStatus.CONTENT_TOO_LARGE, message)
        case [UploadFile() as image]:
            return image
    raise HTTPException(HTTPStatus.BAD_REQUEST, f"`image` must be one uploaded file, not a path or URL. {USAGE}")


def _parse_form(fields: FormData) -> AskForm:
    values: dict[str, Any] = {}
    for name in fields.keys() - {"image"}:
        items = fields.getlist(name)
        if name != "choices" and len(items) > 1:
            raise HTTPException(HTTPStatus.BAD_REQUEST, f"`{name}` is given {len(items)} times. Send it once.")
        values[name] = items if name == "choices" else items[0]
    try:
        return AskForm.model_validate(values)
    except ValidationError as error:
        reasons = "; ".join(f"`{item['loc'][0]}`: {item['msg']}" for item in error.errors())
        message = f"{reasons}. The fields are image, {', '.join(AskForm.model_fields)}."
        raise HTTPException(HTTPStatus.BAD_REQUEST, message) from error
