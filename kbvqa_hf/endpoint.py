"""A client for OpenAI-compatible servers. Released metrics include this file, so it keeps Python 3.11 syntax."""

import asyncio
import math
import os
import re
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import TYPE_CHECKING, NoReturn, TypeVar

import anyio
import httpx2
from anyio.from_thread import start_blocking_portal
from pydantic import BaseModel, ValidationError

from kbvqa_hf.utils.openai_responses import ChatResponse, CompletionLogprobs, CompletionResponse, TokenLogprob
from kbvqa_hf.utils.reasoning import find_reasoning_end, mask_reasoning

if TYPE_CHECKING:
    from openai import AsyncOpenAI

Item = TypeVar("Item")
Result = TypeVar("Result")
Response = TypeVar("Response", bound=BaseModel)

API_KEY_VARIABLE = "KBVQA_API_KEY"
RETRY_TOKEN_LIMITS = (512, 4096)
"""The output limits to try next when a reply is empty or truncated."""
PROBE_PROMPT = "Reply with the word yes."
MIN_CONTEXT_LENGTH = 32
"""A smaller `usage.prompt_tokens` is a placeholder, and not the length of a truncated prompt."""

_BAD_REQUEST_STATUSES = (400, 422)
_OPTIONAL_PARAMETERS = ("response_format", "logprobs")
_LIMIT_PARAMETERS = ("max_tokens", "max_completion_tokens")
_UNSUPPORTED = re.compile(
    r"(?i)support|unrecogni[sz]ed|unknown|unexpected|not (permitted|allowed)|only .{0,20}allowed"
)
_INVALID_SIZE = re.compile(r"(?i)too (large|long)|at (most|least)|up to|exceed|maximum|minimum|(less|greater) than")
_LIMIT_REACHED = re.compile(r"(?i)output limit was reached|higher max_(completion_)?tokens")
_MAX_LIMIT = re.compile(r"(?i)(?:at most|up to|less than or equal to|<=|maximum (?:value )?(?:of|is)) `?(\d[\d,]*)")
_DEPENDS_ON_PROMPT = re.compile(r"(?i)context|prompt|input")

_client: ContextVar["AsyncOpenAI"] = ContextVar("client")


class EndpointError(RuntimeError):
    """A request failed.

    Attributes:
        status: The HTTP status, or None if there was no response.
        response_text: The server's message, without the API key.
    """

    def __init__(self, message: str, status: int | None = None, response_text: str = "") -> None:
        super().__init__(message)
        self.status = status
        self.response_text = response_text


@dataclass(frozen=True)
class ChatReply:
    content: str = ""
    """As the server sent it, including any reasoning. Empty for a refusal."""
    truncated: bool = False
    refused: bool = False
    tokens: Sequence[TokenLogprob] = ()

    @property
    def text(self) -> str:
        """`content` with spaces in place of reasoning and template tokens."""
        return mask_reasoning(self.content, self.truncated)

    def compute_logprob(self, start: int, end: int) -> float | None:
        """Return the log-probability of the tokens that overlap `content[start:end]`, if the server gave them."""
        encoded_tokens = [token.encode() for token in self.tokens]
        # The tokens can also cover reasoning that the server removed from `content`, and the end-of-turn token.
        content_offset = b"".join(encoded_tokens).rfind(self.content.strip().encode())
        if content_offset < 0:
            return None
        start_offset = content_offset + len(self.content[:start].lstrip().encode())
        end_offset = start_offset + len(self.content[start:end].encode())
        total, offset = 0.0, 0
        for token, encoded_token in zip(self.tokens, encoded_tokens, strict=True):
            if offset < end_offset and offset + len(encoded_token) > start_offset:
                total += math.nan if token.logprob is None else token.logprob
            offset += len(encoded_token)
        return min(total, 0.0) if math.isfinite(total) else None


class Endpoint:
    """A model on an OpenAI-compatible server. Its coroutines run inside `map`. Threads can share it.

    Args:
        url: The server's base URL, such as "http://localhost:11434/v1". Nothing is sent elsewhere.
        name: The model's name on the server.
        api_key: By default `KBVQA_API_KEY`. `OPENAI_API_KEY` and the Hugging Face token go only to their own hosts.
        concurrency: The number of simultaneous requests in one call of `map`.
        timeout: The total seconds for one request, including its retries.
        retries: The number of retries after a connection error, a rate limit or a server error.

    Raises:
        ValueError: If an argument is not valid.
    """

    def __init__(
        self,
        url: str,
        name: str,
        *,
        api_key: str | None = None,
        concurrency: int = 8,
        timeout: float = 120,
        retries: int = 5,
    ) -> None:
        if not (concurrency >= 1 and timeout > 0 and retries >= 0):
            raise ValueError("`concurrency` and `timeout` must be above 0, and `retries` at least 0.")
        base_url = _parse_base_url(url)
        self.url, self.name = str(base_url), name
        self.concurrency, self.timeout, self.retries = concurrency, timeout, retries
        self._api_key = _find_api_key(base_url) if api_key is None else api_key.strip()
        if not re.fullmatch(r"[!-~]*", self._api_key):
            raise ValueError("The API key has a space or a character that is not ASCII. Copy it again.")
        self._accepted_parameters: set[str] = set()
        self._rejected_parameters: set[str] = set()
        self._reasoning_token_limit = 0
        self._max_token_limit: int | None = None
        self._returns_logprobs: bool | None = None

    def __repr__(self) -> str:
        """Part of the judge's cache keys."""
        return f"{type(self).__name__}({self.url!r}, {self.name!r})"

    def __reduce__(self) -> NoReturn:
        raise TypeError("An Endpoint cannot be pickled, because it holds an API key.")

    def map(self, function: Callable[[Item], Awaitable[Result]], items: Iterable[Item]) -> list[Result]:
        """Await `function` on each item, `concurrency` at a time, and return the results in order.

        After an error, the calls in progress finish and no other starts. A KeyboardInterrupt cancels them all.
        """
        from kbvqa_hf.utils.openai_client import create_client  # `openai` takes a second to import.

        pending_items = enumerate(list(items))
        results: dict[int, Result] = {}
        errors: list[Exception] = []

        async def run_worker() -> None:
            while not errors and (entry := next(pending_items, None)):
                try:
                    results[entry[0]] = await function(entry[1])
                except Exception as error:
                    errors.append(error)

        async def run_workers() -> None:
            async with create_client(self.url, self._api_key, self.concurrency) as client:
                _client.set(client)
                await asyncio.gather(*(run_worker() for _ in range(self.concurrency)))

        with start_blocking_portal() as portal:  # In its own thread, since a notebook already runs an event loop.
            portal.call(run_workers)
        if errors:
            raise errors[0]
        return [results[index] for index in range(len(results))]

    @property
    def returns_logprobs(self) -> bool:
        """Whether chat replies have token log-probabilities. Sends `PROBE_PROMPT` unless a reply has shown it."""
        if self._returns_logprobs is None:
            [reply] = self.map(lambda prompt: self.chat(prompt, logprobs=True), [PROBE_PROMPT])
            return bool(reply.tokens)
        return self._returns_logprobs

    @cached_property
    def supports_scoring(self) -> bool:
        """Whether the server gives the log-probabilities of supplied text. llama.cpp ignores `echo`."""
        return self.map(self._probe_scoring, ["One, two, three, four"])[0]

    async def chat(
        self,
        prompt: str,
        *,
        image_url: str | None = None,
        max_tokens: int = 32,
        temperature: float = 0.0,
        seed: int | None = None,
        logprobs: bool = False,
        json_schema: Mapping[str, object] | None = None,
        is_usable: Callable[[str], bool] = lambda text: False,
    ) -> ChatReply:
        """Send one user turn. An empty or truncated reply is requested again with each of `RETRY_TOKEN_LIMITS`.

        Args:
            prompt: The turn's text.
            image_url: An image for the turn, as a data URI.
            max_tokens: The first output limit.
            temperature: The sampling temperature.
            seed: The sampling seed.
            logprobs: Whether to request token log-probabilities.
            json_schema: The schema of the reply, for a server that has structured output.
            is_usable: Whether the text of a truncated reply suffices.

        Returns:
            The last reply.

        Raises:
            EndpointError: If a request fails, or the server truncated the prompt.
        """
        parameters: dict[str, object] = {"temperature": temperature}
        if seed is not None:
            parameters["seed"] = seed
        if logprobs:
            parameters["logprobs"] = True
        if json_schema:
            schema = {"name": "reply", "strict": True, "schema": json_schema}
            parameters["response_format"] = {"type": "json_schema", "json_schema": schema}

        limit = max(max_tokens, self._reasoning_token_limit)
        reply = await self._request_reply(prompt, image_url, limit, parameters)
        for higher_limit in RETRY_TOKEN_LIMITS:
            has_text = bool(reply.text.strip())
            if reply.refused or (has_text and (not reply.truncated or is_usable(reply.text))):
                break
            if higher_limit <= limit or limit >= (self._max_token_limit or math.inf):
                continue
            limit, was_reasoning = higher_limit, reply.truncated and not has_text
            try:
                reply = await self._request_reply(prompt, image_url, limit, parameters)
            except EndpointError as error:
                if error.status not in _BAD_REQUEST_STATUSES:
                    raise
                break  # The context length allows no higher limit.
            if not reply.truncated and (was_reasoning or find_reasoning_end(reply.content)):
                # Later questions start from this limit, so that they are not paid for twice.
                self._reasoning_token_limit = max(self._reasoning_token_limit, limit)
        if logprobs and reply.content and not self._returns_logprobs:
            self._returns_logprobs = bool(reply.tokens)
        return reply

    async def score_continuations(self, prompt: str, continuations: Sequence[str]) -> list[float] | None:
        """Return each continuation's log-probability after `prompt`, without a chat template, or None if not given."""
        echoes = await self._request_echoes([prompt, *(prompt + text for text in continuations)], self.retries)
        if echoes is None:
            return None
        # Tokens are compared because `text_offset` also counts tokens that the server adds, such as "<s>".
        (prompt_tokens, prompt_logprobs), *continued_echoes = echoes
        totals = []
        for tokens, logprobs in continued_echoes:
            prefix_length = len(list(takewhile(bool, map(str.__eq__, prompt_tokens, tokens))))
            totals.append(sum(logprobs[prefix_length:]) - sum(prompt_logprobs[prefix_length:]))
        return totals

    async def _probe_scoring(self, text: str) -> bool:
        # Some servers reject `echo` with a 500. That counts only if it persists before and after a successful chat.
        for is_last_round, retries in ((False, 2), (True, max(self.retries, 2))):
            try:
                return await self._request_echoes([text], retries) is not None
            except EndpointError as error:
                if error.status in (*_BAD_REQUEST_STATUSES, 200, 404, 405, 501):
                    return False
                if error.status != 500:
                    raise
            if not is_last_round:
                await self.chat(PROBE_PROMPT, logprobs=True)
        return False

    async def _request_echoes(self, texts: list[str], retries: int) -> list[tuple[list[str], list[float]]] | None:
        """Return each text's tokens and log-probabilities, without the one token that the server must generate."""
        body = {"prompt": texts, "echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0}
        response = await self._post("completions", body, CompletionResponse, retries)
        echoes = []
        for choice in sorted(response.choices, key=lambda choice: choice.index):
            echo = choice.logprobs or CompletionLogprobs()
            logprobs = [logprob for logprob in echo.token_logprobs if logprob is not None]
            if not logprobs or echo.token_logprobs != [None, *logprobs]:  # An echo's first token has no probability.
                return None
            echoes.append((echo.tokens[:-1], [0.0, *logprobs[:-1]]))
        return echoes if len(echoes) == len(texts) else None

    async def _request_reply(
        self, prompt: str, image_url: str | None, limit: int, parameters: Mapping[str, object]
    ) -> ChatReply:
        """Request one reply, renaming or omitting the parameters that the server rejects."""
        content: object = prompt
        if image_url:
            content = [{"type": "image_url", "image_url": {"url": image_url}}, {"type": "text", "text": prompt}]
        rejected_names = set(self._rejected_parameters)
        while True:
            limit = min(limit, self._max_token_limit or limit)
            limit_names = [name for name in _LIMIT_PARAMETERS if name not in rejected_names]
            body = dict.fromkeys(limit_names[:1], limit) | {
                name: value for name, value in parameters.items() if name not in rejected_names
            }
            try:
                messages = [{"role": "user", "content": content}]  # Not every chat template has a system role.
                response = await self._post(
                    "chat/completions", {"messages": messages, **body}, ChatResponse, self.retries
                )
                break
            except EndpointError as error:
                if error.status in _BAD_REQUEST_STATUSES and _LIMIT_REACHED.search(error.response_text):
                    response = None  # OpenAI's reasoning models report a truncated reply as an error.
                    break
                if max_limit := _parse_max_token_limit(error, limit):
                    limit = max_limit
                    if not _DEPENDS_ON_PROMPT.search(error.response_text):
                        self._max_token_limit = max_limit
                elif names := self._find_rejected_parameters(error, list(body)):
                    rejected_names.update(names)
                else:
                    raise
        # Only a request that succeeds without a parameter shows that the parameter caused the error.
        self._rejected_parameters |= rejected_names - self._accepted_parameters
        self._accepted_parameters.update(body)
        if response is None:
            return ChatReply(truncated=True)
        self._validate_prompt_length(prompt, response)
        choice = response.choices[0]
        if choice.message.refusal or choice.finish_reason == "content_filter":
            return ChatReply(refused=True)
        tokens = choice.logprobs.content if choice.logprobs else None
        return ChatReply(choice.message.get_text(), choice.finish_reason == "length", tokens=tokens or ())

    def _find_rejected_parameters(self, error: EndpointError, sent_names: Sequence[str]) -> list[str]:
        message = error.response_text
        names = [name for name in sent_names if re.search(rf"(?i)\b{name}\b", message)]
        optional_names = [name for name in names if name in _OPTIONAL_PARAMETERS]
        if optional_names and error.status in (*_BAD_REQUEST_STATUSES, 403, 500, 501):
            return optional_names
        if error.status not in _BAD_REQUEST_STATUSES or _INVALID_SIZE.search(message):
            return []
        if names and _UNSUPPORTED.search(message):
            return names
        return [name for name in _OPTIONAL_PARAMETERS if name in sent_names and name not in self._accepted_parameters][
            :1
        ]

    def _validate_prompt_length(self, prompt: str, response: ChatResponse) -> None:
        token_count = (response.usage and response.usage.prompt_tokens) or 0
        # Tokenizers give at least one token to each word, and to the punctuation that ends a word.
        min_token_count = int(0.9 * (len(prompt.split()) + len(re.findall(r"\w[.,:;?!](?!\S)", prompt))))
        if MIN_CONTEXT_LENGTH <= token_count < min_token_count:
            raise EndpointError(
                f"{self.url} truncated the prompt: it read {token_count:,} of at least {min_token_count:,} tokens. "
                "Raise the server's context length (OLLAMA_CONTEXT_LENGTH for Ollama), or lower `max_prompt_tokens`.",
                200,
            )

    async def _post(
        self, route: str, body: Mapping[str, object], response_class: type[Response], retries: int
    ) -> Response:
        from openai import APIConnectionError, APIStatusError

        url = f"{self.url}/{route}"
        try:
            with anyio.fail_after(self.timeout):
                response = await _client.get().post(
                    route, body={"model": self.name, **body}, cast_to=httpx2.Response, options={"max_retries": retries}
                )
        except TimeoutError:
            raise EndpointError(
                f"No reply from {url} within {self.timeout:g} s. Raise `timeout`, or check the server."
            ) from None
        except APIConnectionError as error:
            raise EndpointError(f"No reply from {url} ({error.__cause__!r}). Is the server up?") from None
        except APIStatusError as error:
            response = error.response
        if response.is_success:
            with suppress(ValidationError):
                return response_class.model_validate_json(response.content)
        # Raised outside the handlers, because their exceptions quote the response, which can quote the key.
        raise self._build_error(response)

    def _build_error(self, response: httpx2.Response) -> EndpointError:
        from kbvqa_hf.utils.openai_client import get_error_message

        status = response.status_code
        response_text = " ".join(_redact_key(get_error_message(response)[:10_000], self._api_key).split())
        advice = ""
        if status in (401, 403):
            advice = f" Set {API_KEY_VARIABLE} to a key for this server, or pass `api_key=`."
        elif response.is_redirect:
            advice = " Redirects are not followed: give the final URL."
        elif status == 404 or response.is_success:
            advice = f" Check the URL, which usually ends in /v1, and the model's name, {self.name!r}."
        elif (delay := response.headers.get("Retry-After", "")).isdecimal():
            advice = f" It asks to wait {delay} s."
        return EndpointError(
            f"{response.url} answered {status}: {response_text[:400]!r}.{advice}", status, response_text
        )


def _parse_max_token_limit(error: EndpointError, sent_limit: int) -> int | None:
    """Return the highest output limit that the model allows, if `error` gives one below `sent_limit`."""
    names_limit = re.search(r"max_(completion_)?tokens|(completion|output) tokens", error.response_text)
    match = _MAX_LIMIT.search(error.response_text)
    if error.status not in _BAD_REQUEST_STATUSES or not names_limit or not match:
        return None
    max_limit = int(match[1].replace(",", ""))
    return max_limit if max_limit < sent_limit else None


def _redact_key(text: str, api_key: str) -> str:
    """Replace `api_key` in `text`, also where it is escaped for JSON, a URL or HTML."""
    character_patterns = [
        rf"(?:&#x{code:x};|&#{code};|%{code:x}|\\{{1,4}}u00{code:x}|\\{{0,3}}{re.escape(chr(code))})"
        for code in api_key.encode()
    ]
    return re.sub("".join(character_patterns), "[key]", text, flags=re.IGNORECASE) if api_key else text


def _parse_base_url(text: str) -> httpx2.URL:
    with suppress(httpx2.InvalidURL):
        url = httpx2.URL(text.strip())
        if url.scheme in ("http", "https") and url.host and not (url.userinfo or url.query):
            return url.copy_with(path=url.path.rstrip("/").removesuffix("/chat/completions") or "/v1")
    # The URL is not quoted, as it may hold a password.
    raise ValueError(
        f"Give a URL like http://localhost:8000/v1, with no password or query. A key goes in {API_KEY_VARIABLE}."
    )


def _find_api_key(url: httpx2.URL) -> str:
    api_key = os.environ.get(API_KEY_VARIABLE)
    if not api_key and url.scheme == "https":
        if url.host == "api.openai.com":
            api_key = os.environ.get("OPENAI_API_KEY")
        elif url.host == "router.huggingface.co":
            from huggingface_hub import get_token

            api_key = get_token()
    return (api_key or "").strip()
