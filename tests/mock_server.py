"""An OpenAI-compatible server on loopback, whose replies a test scripts.

with MockServer(Reply(429, headers={"Retry-After": "1"}), "dog") as server:
    HostedReader(server.url, "any").generate(...)

`pytest_plugins = ["tests.mock_server"]` gives the `retry_delays` fixture. PYTEST_DONT_REWRITE
"""

import json
import re
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


@dataclass(frozen=True)
class Reply:
    status: int = 200
    body: object = ""
    headers: dict = field(default_factory=dict)
    stalls: bool = False
    """Whether to send whitespace without end, as a gateway does to keep a connection open."""


@dataclass(frozen=True)
class Request:
    path: str
    headers: dict
    body: dict


def chat_reply(content, finish_reason="stop", usage=None, **message_fields):
    message = {"role": "assistant", "content": content, **message_fields}
    return Reply(body={"choices": [{"index": 0, "message": message, "finish_reason": finish_reason}], "usage": usage})


def logprobs_reply(*tokens, content=None):
    """Return a script entry from `(token, logprob)` pairs. Like a real server, it reports them only on request."""

    def build_reply(body):
        encoded_tokens = [token.encode() if isinstance(token, str) else token for token, _ in tokens]
        reply = chat_reply(b"".join(encoded_tokens).decode() if content is None else content)
        entries = [
            {"token": token.decode(errors="replace"), "logprob": logprob, "bytes": list(token), "top_logprobs": []}
            for token, (_, logprob) in zip(encoded_tokens, tokens, strict=True)
        ]
        reply.body["choices"][0]["logprobs"] = {"content": entries} if body.get("logprobs") else None
        return reply

    return build_reply


def error_reply(status, message, **headers):
    return Reply(status, {"error": {"message": message}}, headers)


def vllm_echo(get_token_logprob):
    """Return a `completions=` that echoes each prompt as vLLM does. A token is a word with its space, or a newline."""

    def build_reply(body):
        choices = []
        for index, prompt in enumerate(body["prompt"]):
            tokens = ["<s>", *re.findall(r" ?\S+|\s", prompt), " generated"]
            logprobs = {"tokens": tokens, "token_logprobs": [None, *map(get_token_logprob, tokens[1:])]}
            choices.append({"index": index, "text": prompt + " generated", "logprobs": logprobs})
        return Reply(body={"choices": choices})

    return build_reply


class MockServer(ThreadingHTTPServer):
    """Gives the chat `replies` in turn, and then repeats the last. `completions` answers /v1/completions.

    Each is the assistant's text, a `Reply`, or a function from the request's body to either.
    """

    def __init__(self, *replies, completions=None):
        super().__init__(("127.0.0.1", 0), MockRequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.requests = []
        self.stopped = threading.Event()
        self.disconnected = threading.Event()
        """Set when a client closes the connection of a reply that stalls."""
        self._replies, self._completions, self._lock = list(replies), completions, threading.Lock()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exception_info):
        self.stopped.set()
        self.shutdown()
        self.server_close()

    @property
    def chat_bodies(self):
        return [request.body for request in self.requests if request.path == "/v1/chat/completions"]

    def get_reply(self, request):
        with self._lock:
            self.requests.append(request)
            if request.path == "/v1/chat/completions":
                reply = self._replies.pop(0) if len(self._replies) > 1 else self._replies[0]
            else:
                reply = (request.path == "/v1/completions" and self._completions) or error_reply(404, "Not found")
        reply = reply(request.body) if callable(reply) else reply
        return chat_reply(reply) if isinstance(reply, str) else reply


class MockRequestHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        reply = self.server.get_reply(Request(self.path, dict(self.headers), body))
        content = (reply.body if isinstance(reply.body, str) else json.dumps(reply.body)).encode()
        with suppress(ConnectionError):  # The client may have timed out.
            self.send_response(reply.status)
            if not reply.stalls:
                self.send_header("Content-Length", len(content))
            for name, value in reply.headers.items():
                self.send_header(name, value)
            self.end_headers()
            while reply.stalls and not self.server.stopped.wait(0.01):
                self.wfile.write(b" ")
            self.wfile.write(content)
            return
        self.server.disconnected.set()

    def log_message(self, *args):
        pass


@pytest.fixture
def retry_delays(monkeypatch):
    """The seconds that the `openai` client would have waited before each retry. No time passes."""
    import anyio

    delays, sleep = [], anyio.sleep

    async def record_delay(delay):
        if delay:
            delays.append(delay)
        await sleep(0)

    monkeypatch.setattr(anyio, "sleep", record_delay)
    return delays
