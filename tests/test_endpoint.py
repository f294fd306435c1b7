import _thread
import asyncio
import json
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from email.utils import formatdate
from urllib.parse import quote

import httpx2
import pytest

from kbvqa_hf import endpoint
from kbvqa_hf.endpoint import Endpoint, EndpointError
from tests.mock_server import MockServer, Reply, chat_reply, error_reply, logprobs_reply, vllm_echo

pytest_plugins = ["tests.mock_server"]

QUESTION = "Which animal barks?"
MESSAGES = [{"role": "user", "content": QUESTION}]
SCHEMA = {"type": "object"}


@pytest.fixture(autouse=True)
def isolate_endpoint(monkeypatch, retry_delays):
    monkeypatch.delenv("KBVQA_API_KEY", raising=False)


def request_reply(client, prompt=QUESTION, **options):
    return client.map(lambda text: client.chat(text, **options), [prompt])[0]


def request_text(client, prompt=QUESTION, **options):
    return request_reply(client, prompt, **options).text.strip()


def get_limits(server):
    return [body.get("max_tokens") for body in server.chat_bodies]


@pytest.mark.parametrize("suffix", ["", "/", "/v1", "/v1/", "/v1/chat/completions"])
def test_endpoint_accepts_url_variants(suffix):
    with MockServer(" dog\n") as server:
        assert request_text(Endpoint(server.url.removesuffix("/v1") + suffix, "small")) == "dog"
    assert server.chat_bodies == [{"model": "small", "messages": MESSAGES, "max_tokens": 32, "temperature": 0}]


@pytest.mark.parametrize("url", ["localhost:8000", "http://me:secret@localhost/v1", "http://localhost/v1?key=secret"])
def test_endpoint_rejects_invalid_url_without_quoting_it(url):
    with pytest.raises(ValueError, match="Give a URL") as error:
        Endpoint(url, "small")
    assert "secret" not in str(error.value)


def test_endpoint_neither_retries_nor_shows_a_rejected_key(monkeypatch):
    monkeypatch.setenv("KBVQA_API_KEY", "sk-secret\n")
    with MockServer(error_reply(401, "Incorrect key: sk-secret")) as server:
        client = Endpoint(server.url, "small")
        with pytest.raises(EndpointError, match=r"401.*KBVQA_API_KEY") as error:
            request_text(client)
    assert [request.headers["Authorization"] for request in server.requests] == ["Bearer sk-secret"]
    assert "sk-secret" not in f"{error.value} {client!r}"
    with pytest.raises(TypeError):
        pickle.dumps(client)


@pytest.mark.parametrize("status", [200, 401])
@pytest.mark.parametrize(
    "escape",
    [
        lambda key: json.dumps({"error": {"message": key}}),
        lambda key: json.dumps({"key": key}).replace("/", "\\/").replace("+", "\\u002B"),
        lambda key: json.dumps({"upstream": json.dumps(key)}),
        lambda key: quote(key, safe=""),
    ],
)
def test_endpoint_redacts_an_escaped_key_from_the_traceback(escape, status):
    api_key = 'sk/a+b"c\\' + "private"
    with MockServer(Reply(status, escape(api_key))) as server, pytest.raises(EndpointError, match=r"\[key\]") as error:
        request_text(Endpoint(server.url, "small", api_key=api_key))
    assert "private" not in "".join(traceback.format_exception(error.value))
    assert error.value.__context__ is None


def test_endpoint_sends_other_services_credentials_only_to_them(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_private")
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "sk-private")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Gateway: private\nAuthorization: Bearer private")
    with MockServer("dog") as server, MockServer("cat") as other_server:
        monkeypatch.setenv("OPENAI_BASE_URL", other_server.url)
        assert request_text(Endpoint(server.url, "small")) == "dog"
    assert "Authorization" not in server.requests[0].headers
    assert "private" not in repr(server.requests)
    urls = ["https://api.openai.com", "https://router.huggingface.co", "http://api.openai.com", "https://example.com"]
    assert [endpoint._find_api_key(httpx2.URL(url)) for url in urls] == ["sk-private", "hf_private", "", ""]


def test_endpoint_does_not_follow_redirects():
    with MockServer("dog") as other_server:
        redirect = Reply(307, headers={"Location": f"{other_server.url}/chat/completions"})
        with MockServer(redirect) as server, pytest.raises(EndpointError, match="Redirects are not followed"):
            request_text(Endpoint(server.url, "small"))
    assert not other_server.requests


def test_endpoint_honors_retry_after_as_seconds_or_a_date(retry_delays):
    values = ["7", formatdate(time.time() + 90, usegmt=True)]
    with MockServer(*(Reply(429, headers={"Retry-After": value}) for value in values), "dog") as server:
        assert request_text(Endpoint(server.url, "small")) == "dog"
    assert retry_delays[0] == pytest.approx(7, abs=1)
    assert 30 < retry_delays[1] <= 90


@pytest.mark.parametrize(("delay", "timeout"), [("7200", 120), ("90", 60)])
def test_endpoint_reports_a_retry_after_beyond_its_timeout(retry_delays, delay, timeout):
    reply = Reply(429, headers={"Retry-After": delay})
    with MockServer(reply) as server, pytest.raises(EndpointError, match=f"wait {delay} s"):
        request_text(Endpoint(server.url, "small", timeout=timeout))
    assert not retry_delays


def test_endpoint_backs_off_and_then_raises(retry_delays):
    with MockServer(error_reply(500, "out of memory")) as server, pytest.raises(EndpointError, match="out of memory"):
        request_text(Endpoint(server.url, "small", retries=3))
    assert len(server.requests) == 4
    assert retry_delays[0] < retry_delays[1] < retry_delays[2]


def test_endpoint_retries_a_refused_connection(retry_delays):
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        with pytest.raises(EndpointError, match=r"No reply from .*ConnectError"):
            request_text(Endpoint(f"http://127.0.0.1:{closed_port.getsockname()[1]}", "small", retries=2))
    assert len(retry_delays) == 2


@pytest.mark.parametrize(
    "body",
    [
        {"error": {"message": "Provider failed", "code": 502}},
        {"error": "Provider failed"},
        {"choices": [{"message": {"content": "ca"}, "finish_reason": "error"}]},
        {"choices": [{"message": {"content": ""}, "error": {"message": "Slow down", "code": 429}}]},
    ],
)
def test_endpoint_retries_an_error_inside_a_200_response(body):
    with MockServer(Reply(body=body), "dog") as server:
        assert request_text(Endpoint(server.url, "small")) == "dog"
    assert get_limits(server) == [32, 32]
    with MockServer(Reply(body=body)) as server, pytest.raises(EndpointError):
        request_text(Endpoint(server.url, "small"))


@pytest.mark.parametrize(
    "body",
    [
        "<html>Log in</html>",
        "[1]",
        {"choices": []},
        {"choices": "dog"},
        {"choices": ["dog"]},
        {"choices": [{"message": "dog"}]},
        {"choices": [{"message": {"content": 7}}]},
        {"choices": [{"message": {"content": ["dog"]}}]},
    ],
)
def test_endpoint_reports_a_malformed_body(body):
    with MockServer(Reply(body=body)) as server, pytest.raises(EndpointError, match="Check the URL"):
        request_text(Endpoint(server.url, "small"))


@pytest.mark.parametrize("sends_whitespace", [False, True])
def test_endpoint_timeout_is_a_total_limit(sends_whitespace):
    reply = Reply(stalls=True) if sends_whitespace else lambda body: server.stopped.wait() and "late"
    with MockServer(reply) as server, pytest.raises(EndpointError, match=r"No reply from .* within 0.3 s"):
        request_text(Endpoint(server.url, "small", timeout=0.3))
    assert len(server.requests) <= 1


def test_keyboard_interrupt_cancels_a_stalled_request():
    def interrupt_and_stall(body):
        if hasattr(signal, "pthread_kill"):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        else:
            _thread.interrupt_main()
        return Reply(stalls=True)

    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # Background jobs ignore SIGINT.
    try:
        with MockServer(interrupt_and_stall) as server:
            client = Endpoint(server.url, "small", concurrency=1, timeout=3600)
            with pytest.raises(KeyboardInterrupt):
                client.map(client.chat, [QUESTION, QUESTION])
            assert server.disconnected.wait(60)
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    assert len(server.requests) == 1


def test_endpoint_works_inside_a_running_event_loop():
    async def run_notebook_cell():
        return request_text(Endpoint(server.url, "small"))

    with MockServer("dog") as server:
        assert asyncio.run(run_notebook_cell()) == "dog"


def test_endpoint_renames_or_omits_rejected_parameters_once():
    def reply_strictly(body):
        if "max_tokens" in body:
            return error_reply(400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.")
        return (
            error_reply(400, "'temperature' does not support 0 with this model.") if "temperature" in body else "dog"
        )

    with MockServer(reply_strictly) as server:
        client = Endpoint(server.url, "small")
        assert [request_text(client, seed=1) for _ in range(2)] == ["dog", "dog"]
    assert len(server.requests) == 4
    assert server.chat_bodies[-1] == {"model": "small", "messages": MESSAGES, "max_completion_tokens": 32, "seed": 1}


@pytest.mark.parametrize(
    ("name", "error"),
    [
        ("logprobs", error_reply(403, "You are not allowed to request logprobs from this model")),
        ("response_format", error_reply(400, "This response_format type is unavailable now")),
        ("response_format", error_reply(400, "Invalid request")),
        ("seed", Reply(422, {"detail": [{"loc": ["body", "seed"], "msg": "Not permitted", "input": "max_tokens"}]})),
    ],
)
def test_endpoint_omits_only_the_rejected_parameter(name, error):
    with MockServer(lambda body: error if name in body else "dog") as server:
        client = Endpoint(server.url, "small")
        assert [request_text(client, seed=1, logprobs=True, json_schema=SCHEMA) for _ in range(2)] == ["dog", "dog"]
    first_body, *later_bodies = server.chat_bodies
    assert [first_body.keys() - body.keys() for body in later_bodies] == [{name}, {name}]


def test_endpoint_keeps_parameters_that_did_not_cause_the_error():
    with MockServer(*[error_reply(400, "Invalid image")] * 3, "dog") as server:
        client = Endpoint(server.url, "small")
        with pytest.raises(EndpointError, match="Invalid image"):
            request_text(client, logprobs=True, json_schema=SCHEMA)
        request_text(client, logprobs=True, json_schema=SCHEMA)
    assert server.chat_bodies[-1] == server.chat_bodies[0]


def test_endpoint_does_not_mistake_a_long_prompt_for_a_rejected_parameter():
    with (
        MockServer(error_reply(400, "'max_tokens' is too large")) as server,
        pytest.raises(EndpointError, match="large"),
    ):
        request_text(Endpoint(server.url, "small"))
    assert len(server.requests) == 1


def test_endpoint_lowers_the_output_limit_to_the_models_maximum():
    def reply_within_maximum(body):
        if body["max_tokens"] > 300:
            return error_reply(400, "max_tokens is too large: 512. This model supports at most 300 completion tokens.")
        return "dog" if body["max_tokens"] == 300 else chat_reply("do", "length")

    with MockServer(reply_within_maximum) as server:
        client = Endpoint(server.url, "small")
        assert [request_text(client) for _ in range(2)] == ["dog", "dog"]
    assert get_limits(server) == [32, 512, 300, 32, 300]


def test_endpoint_forgets_a_maximum_that_depends_on_the_prompt():
    with MockServer(error_reply(400, "max_tokens must be at most 5 for a prompt of 4091 tokens"), "dog") as server:
        client = Endpoint(server.url, "small")
        assert [request_text(client) for _ in range(2)] == ["dog", "dog"]
    assert get_limits(server) == [32, 5, 32]


@pytest.mark.parametrize(
    "reply",
    [
        "<think>\nIt barks.\n</think>\n\ndog",
        chat_reply("dog", reasoning_content="It barks."),
        chat_reply([{"type": "thinking", "thinking": "It barks."}, {"type": "text", "text": "dog"}]),
    ],
)
def test_chat_omits_reasoning(reply):
    with MockServer(reply) as server:
        assert request_text(Endpoint(server.url, "small")) == "dog"
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("first_reply", "second_reply", "limits"),
    [
        (chat_reply(None, "length", reasoning="It"), "dog", [32, 512, 512]),
        (chat_reply("<think>It", "length"), "dog", [32, 512, 512]),
        (chat_reply("Thinking Process:\n\nIt barks", "length"), "dog", [32, 512, 512]),
        (chat_reply("The user asks", "length"), "The user asks.</think>dog", [32, 512, 512]),
        (
            error_reply(400, "Could not finish the message because max_tokens or model output limit was reached."),
            "dog",
            [32, 512, 512],
        ),
        (chat_reply("do", "length"), "dog", [32, 512, 32]),
        ("", "dog", [32, 512, 32]),
    ],
)
def test_chat_raises_the_output_limit_and_keeps_it_for_a_reasoning_model(first_reply, second_reply, limits):
    with MockServer(first_reply, second_reply) as server:
        client = Endpoint(server.url, "small")
        assert [request_text(client) for _ in range(2)] == ["dog", "dog"]
    assert get_limits(server) == limits


@pytest.mark.parametrize("later_reply", ["", error_reply(400, "'max_tokens' is too large")])
def test_chat_returns_empty_text_if_the_model_never_answers(later_reply):
    with MockServer("", later_reply) as server:
        assert request_text(Endpoint(server.url, "small")) == ""


@pytest.mark.parametrize("reply", [chat_reply(None, refusal="No."), chat_reply("do", "content_filter")])
def test_chat_does_not_repeat_a_refused_request(reply):
    with MockServer(reply) as server:
        assert request_text(Endpoint(server.url, "small")) == ""
    assert len(server.requests) == 1


def test_chat_detects_a_truncated_prompt():
    replies = [chat_reply("dog", usage={"prompt_tokens": count}) for count in (3000, 0, 2048)]
    with MockServer(*replies) as server:
        client = Endpoint(server.url, "small")
        assert [request_text(client, "word " * 3000) for _ in range(2)] == ["dog", "dog"]
        with pytest.raises(EndpointError, match="truncated the prompt: it read 2,048"):
            request_text(client, "word " * 3000)


def test_map_runs_requests_concurrently_and_keeps_their_order():
    barrier = threading.Barrier(4, timeout=60)

    def echo_prompt(body):
        barrier.wait()
        return body["messages"][0]["content"]

    with MockServer(echo_prompt) as server:
        client = Endpoint(server.url, "small", concurrency=4, retries=0)
        assert [reply.text for reply in client.map(client.chat, "abcdefgh")] == list("abcdefgh")


def test_score_continuations_reads_an_echo():
    with MockServer(completions=vllm_echo(lambda token: -len(token))) as server:
        client = Endpoint(server.url, "small")
        assert client.supports_scoring
        results = client.map(lambda prompt: client.score_continuations(prompt, [" dog", " sea lion\n"]), ["Answer:"])
    assert results == [[-4, -10]]


@pytest.mark.parametrize(
    "reply",
    [
        None,
        error_reply(400, "Setting 'echo' and 'logprobs' at the same time is not supported."),
        error_reply(501, "Not implemented"),
        Reply(body={"choices": [{"text": " five", "logprobs": {"content": [{"token": " five", "logprob": -1}]}}]}),
        Reply(body={"choices": [{"text": " five", "logprobs": {"tokens": [" five"], "token_logprobs": [-1]}}]}),
        Reply(body={"choices": [{"text": " five", "logprobs": None}]}),
        Reply(body={"choices": ["five"]}),
    ],
)
def test_supports_scoring_probes_an_incapable_server_once(reply):
    with MockServer(completions=reply) as server:
        client = Endpoint(server.url, "small")
        assert [client.supports_scoring for _ in range(2)] == [False, False]
    assert len(server.requests) == 1


@pytest.mark.parametrize(("error_count", "expected"), [(2, True), (5, True), (100, False)])
def test_supports_scoring_survives_transient_errors(error_count, expected):
    def fail_then_echo(body):
        is_failing = len(server.requests) <= error_count
        return error_reply(500, "Internal error") if is_failing else vllm_echo(lambda token: -1)(body)

    with MockServer("yes", completions=fail_then_echo) as server:
        assert Endpoint(server.url, "small").supports_scoring is expected


def test_supports_scoring_is_not_decided_during_an_outage():
    recovered = threading.Event()

    def reply(body):
        return vllm_echo(lambda token: -1)(body) if recovered.is_set() else error_reply(500, "Restarting")

    with MockServer(reply, completions=reply) as server:
        client = Endpoint(server.url, "small")
        with pytest.raises(EndpointError, match="Restarting"):
            _ = client.supports_scoring
        recovered.set()
        assert client.supports_scoring


@pytest.mark.parametrize(("reply", "expected"), [(logprobs_reply(("yes", -0.1)), True), ("yes", False)])
def test_returns_logprobs_probes_once(reply, expected):
    with MockServer(reply) as server:
        client = Endpoint(server.url, "small")
        assert [client.returns_logprobs for _ in range(2)] == [expected, expected]
    assert [body["messages"][0]["content"] for body in server.chat_bodies] == [endpoint.PROBE_PROMPT]


def test_openai_is_not_imported_before_the_first_request():
    code = "import sys, kbvqa_hf.metrics.judge as judge; judge.Judge('a', 'http://localhost'); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"openai", "torch"} & set(modules)
