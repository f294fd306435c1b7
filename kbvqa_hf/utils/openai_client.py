"""The `openai` client, restricted to one server. Released metrics include this file (Python 3.11)."""

import json
from functools import cache

import httpx2
import openai

_LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")
_get_ssl_context = cache(httpx2.create_ssl_context)


def create_client(url: str, api_key: str, max_connections: int) -> openai.AsyncOpenAI:
    """Return a client that follows no redirect, ignores `OPENAI_*` variables, and retries errors in a 200 response."""

    async def replace_headers(request: httpx2.Request) -> None:
        # The client adds headers from OPENAI_ORG_ID, OPENAI_PROJECT_ID and OPENAI_CUSTOM_HEADERS for any host.
        headers = {
            "Host": request.url.netloc.decode(),
            "Content-Length": str(len(request.content)),
            "Content-Type": "application/json",
            "Accept": "application/json",
            "User-Agent": "kbvqa-hf",
        }
        if api_key:
            headers["Authorization"] = f"Bearer {api_key}"
        request.headers = httpx2.Headers(headers)

    http_client = httpx2.AsyncClient(
        follow_redirects=False,
        verify=_get_ssl_context(),
        limits=httpx2.Limits(max_connections=max_connections),
        trust_env=httpx2.URL(url).host not in _LOOPBACK_HOSTS,  # A proxy cannot reach this machine's loopback.
        event_hooks={"request": [replace_headers], "response": [_correct_status]},
    )
    return openai.AsyncOpenAI(base_url=url, api_key=api_key or "unused", timeout=None, http_client=http_client)


async def _correct_status(response: httpx2.Response) -> None:
    """Give a generation error, which OpenRouter reports with status 200, the status that decides about a retry."""
    if response.status_code == httpx2.codes.NOT_IMPLEMENTED:
        response.headers["x-should-retry"] = "false"
    if not response.is_success:
        return
    await response.aread()
    match _parse_json(response):
        case {"error": {"code": int(status)}} | {"choices": [{"error": {"code": int(status)}}, *_]} if (
            400 <= status < 600
        ):
            response.status_code = status
        case {"error": error} | {"choices": [{"error": error}, *_]} if error:
            response.status_code = 500
        case {"choices": [{"finish_reason": "error" | "abort"}, *_]}:
            response.status_code = 500


def get_error_message(response: httpx2.Response) -> str:
    """Return the message in an error response, without the copy of the request that some servers add."""
    match _parse_json(response):
        case {"error": {"metadata": {"raw": str(message)}}}:  # OpenRouter passes on its provider's error.
            return message
        case {"error": {"message": str(message), "param": str(parameter)}} if parameter not in message:
            return f"{parameter}: {message}"
        case {"error": {"message": str(message)} | str(message)} | {"message": str(message)}:
            return message
        case {"detail": [{"loc": location, "msg": message}, *_]}:
            return f"{json.dumps(location)}: {message}"
    return response.text


def _parse_json(response: httpx2.Response) -> object:
    try:
        return response.json()
    except ValueError:
        return None
