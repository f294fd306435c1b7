import io
import json
import os
import socket
import subprocess
import sys
import threading
import time
from base64 import b64decode
from pathlib import Path

import httpx2
import pytest
from huggingface_hub import snapshot_download
from PIL import ExifTags, Image

from kbvqa_hf import HostedReader, pipeline
from kbvqa_hf.endpoint import EndpointError
from kbvqa_hf.processing.prompts import Prompt
from kbvqa_hf.utils.images import load_image
from tests.mock_server import MockServer, chat_reply, error_reply, logprobs_reply, vllm_echo

pytest_plugins = ["tests.mock_server"]

ROW = {
    "question": "Which animal is this?",
    "photo_hash": "0",
    "caption": "A pet sleeps.",
    "candidates": [{"answer": "zebu", "logprob": -1.0}, {"answer": "yak", "logprob": -1.1}],
}


@pytest.fixture(autouse=True)
def forbid_local_reader(monkeypatch):
    monkeypatch.setattr("transformers.AutoModelForCausalLM.from_pretrained", None)


def create_pipeline(server, settings=None, **options):
    return pipeline("kb-vqa", model=HostedReader(server.url, "big", **options), effort="high", **settings or {})


def create_prompt(**fields):
    return Prompt(text="Question: Which animal is this?\nAnswer:", input_ids=(), **fields)


def generate_answers(reply, **fields):
    with MockServer(reply) as server:
        return HostedReader(server.url, "big").generate([create_prompt(**fields)], 1, 16)[0]


def decode_sent_image(body):
    [url] = [part["image_url"]["url"] for part in body["messages"][0]["content"] if part["type"] == "image_url"]
    return b64decode(url.removeprefix("data:image/jpeg;base64,"))


@pytest.fixture
def tagged_image(tmp_path):
    """A large JPEG that is stored on its side, with an author and a comment."""
    exif = Image.Exif()
    exif.update({ExifTags.Base.Orientation: 6, ExifTags.Base.Artist: "private author"})
    Image.new("RGB", (1600, 800), "red").save(tmp_path / "private-name.jpg", exif=exif, comment="private comment")
    return tmp_path / "private-name.jpg"


@pytest.mark.parametrize(("options", "size"), [({}, (512, 1024)), ({"max_image_size": 64}, (32, 64))])
def test_hosted_reader_sends_a_resized_image_without_metadata(tagged_image, options, size):
    prompt = create_prompt(image=load_image(tagged_image))
    with MockServer("dog") as server:
        reader = HostedReader(server.url, "big", send_images=True, **options)
        assert reader.generate([prompt], 1, 16) == [[("dog", None)]]
        assert reader.generate_text([prompt], 64) == ["dog"]
        expected_provenance = {"url": server.url, "name": "big", "weighs": False, "send_images": True} | options
        assert reader.provenance() == expected_provenance
    assert len(server.requests) == 2
    for body in server.chat_bodies:
        data = decode_sent_image(body)
        assert Image.open(io.BytesIO(data)).size == size
        assert b"private" not in data
        assert b"Exif" not in data
    assert prompt.image.image.size == (800, 1600)


def test_hosted_reader_sends_no_image_by_default(tagged_image):
    prompt = create_prompt(image=load_image(tagged_image))
    with MockServer("dog") as server:
        reader = HostedReader(server.url, "big")
        reader.generate([prompt], 1, 16)
        reader.generate_text([prompt], 64)
        assert reader.provenance() == {"url": server.url, "name": "big", "weighs": False}
    assert not reader.accepts_images
    assert [type(body["messages"][0]["content"]) for body in server.chat_bodies] == [str, str]


def test_hosted_reader_rejects_a_string_for_send_images():
    with pytest.raises(ValueError, match="send_images"):
        HostedReader("http://localhost", "big", send_images="false")


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (logprobs_reply(("sea", -0.5), (" lion", -0.25), (".", -3), (" It", -3), (" barks", -3)), ("sea lion", -0.75)),
        (logprobs_reply(('{"', -3), ("answer", -3), ('": "', -3), ("answer", -0.5), ('"}', -3)), ("answer", -0.5)),
        (logprobs_reply(("<think>dog?</think>", -3), ("dog", -0.5), ("<|im_end|>", -3)), ("dog", -0.5)),
        (logprobs_reply(("dog?", -3), ("\n", -3), ("dog", -0.5), ("<eos>", -3), content="\ndog"), ("dog", -0.5)),
        (logprobs_reply(("é: ", 0), content="dog"), ("dog", None)),
        (logprobs_reply(("“", -3), ("caf", -0.5), (b"\xc3", -0.25), (b"\xa9", -0.25), ("”", -3)), ("café", -1)),
        (logprobs_reply(("dog", None)), ("dog", None)),
    ],
)
def test_generate_sums_the_logprobs_of_the_answers_tokens(reply, expected):
    assert generate_answers(reply) == [expected]


def test_generate_scores_a_choice_by_its_letter():
    reply = logprobs_reply(("Answer", -3), (":", -3), (" B", -0.5))
    assert generate_answers(reply, choices=("dog", "cat")) == [("cat", -0.5)]


def test_generate_constrains_the_reply_to_the_choices():
    def select_last_choice(body):
        schema = body["response_format"]["json_schema"]["schema"]
        return json.dumps({"answer": schema["properties"]["answer"]["enum"][-1]})

    assert generate_answers(select_last_choice, choices=("dog", 'a  "<b>" tag')) == [('a  "<b>" tag', None)]


@pytest.mark.parametrize(
    "reply", ["I do not know.", chat_reply("dog dog dog", "length"), chat_reply('{"answer": "do', "length")]
)
def test_generate_returns_no_answer(reply):
    assert generate_answers(reply) == []


def test_generate_accepts_a_truncated_reply_whose_answer_is_complete():
    with MockServer(chat_reply("dog\nQuestion: Which", "length")) as server:
        assert HostedReader(server.url, "big").generate([create_prompt()], 1, 16) == [[("dog", None)]]
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    "reply",
    [
        "<think>Hmm.</think>\nIt barks.\nIt has a collar.<|eot_id|>",
        chat_reply("It barks. It has a collar. It al", "length"),
    ],
)
def test_generate_text_returns_whole_sentences_without_reasoning(reply):
    with MockServer(reply) as server:
        assert HostedReader(server.url, "big").generate_text([create_prompt()], 64) == ["It barks. It has a collar."]
    [body] = server.chat_bodies
    assert body["messages"] == [{"role": "user", "content": create_prompt().text}]
    assert "response_format" not in body


def test_pipeline_shows_candidates_to_a_server_without_logprobs():
    with MockServer("Yak.") as server:
        vqa = create_pipeline(server)
        [best] = vqa(ROW, top_k=3, return_evidence=True)
        with pytest.raises(ValueError, match="min_score"):
            vqa(ROW, min_score=0.5)
    assert (best["answer"], best["score"], best["evidence"]["route"]) == ("Yak", None, "chosen")
    sent_text = server.chat_bodies[-1]["messages"][-1]["content"]
    assert sent_text.endswith(best["evidence"]["prompt"])
    assert "zebu, yak" in sent_text
    assert "A pet sleeps." in sent_text


def test_pipeline_refuses_min_score_before_sending_a_question():
    with MockServer("dog") as server, pytest.raises(ValueError, match="min_score"):
        create_pipeline(server)(ROW, min_score=0.5)
    assert ROW["question"] not in repr(server.requests)


def test_pipeline_scores_answers_from_token_logprobs():
    def reply_by_question(body):
        return logprobs_reply(("dog", -5.0 if "Hard?" in body["messages"][0]["content"] else -0.01))(body)

    rows = [ROW | {"question": question} for question in ("Easy?", "Hard?")]
    with MockServer(reply_by_question) as server:
        vqa = create_pipeline(server)
        [easy], [hard] = vqa(rows)
        filtered_answers = vqa(rows, min_score=(easy["score"] + hard["score"]) / 2)
    assert 0 < hard["score"] < easy["score"] < 1
    assert [best["answer"] for [best] in filtered_answers] == ["dog", None]


def test_pipeline_sends_the_image_on_request_and_explains_the_answer(tagged_image):
    with MockServer('{"answer": "red"}', "<think>Hmm.</think>The image is red.") as server:
        vqa = create_pipeline(server, {"detector": None, "ocr": False}, send_images=True)
        [best] = vqa(tagged_image, "Which color is this?", explain=True)
    assert (best["answer"], best["explanation"]) == ("red", "The image is red.")
    assert Image.open(io.BytesIO(decode_sent_image(server.chat_bodies[0]))).size == (512, 1024)
    assert "private" not in repr(server.requests)


def test_pipeline_sends_only_text_by_default(tiny_components, tagged_image):
    with MockServer("dog") as server:
        [best] = create_pipeline(server, tiny_components)(tagged_image, "Why?", return_evidence=True)
    [[message]] = [body["messages"] for body in server.chat_bodies]
    assert best["answer"] == "dog"
    assert len(best["evidence"]["prompt"]) < len(message["content"]) < len(best["evidence"]["prompt"]) + 500
    assert "private" not in repr(server.requests)


@pytest.mark.parametrize("newline_logprob", [-0.1, -9.0])
def test_pipeline_scores_hidden_candidates_on_a_server_that_echoes(newline_logprob):
    logprobs = {" yak": -0.5, " zebu": -6.0, "\n": newline_logprob}
    with MockServer("unused", completions=vllm_echo(lambda token: logprobs.get(token, -1.0))) as server:
        vqa = create_pipeline(server)
        best, second = vqa(ROW, top_k=2, return_evidence=True)
        [choice] = vqa(ROW, choices=["zebu", "yak"])
        assert create_pipeline(server, weigh=False)(ROW) == [{"answer": "unused", "score": None}]
    assert (best["answer"], second["answer"], choice["answer"]) == ("yak", "zebu", "yak")
    assert 1 > best["score"] > second["score"]
    assert choice["score"] > 0.5
    assert "zebu" not in best["evidence"]["prompt"]
    assert best["evidence"]["candidates"][0]["reader_logprob"] == pytest.approx(-0.5 + newline_logprob)


def test_pipeline_gives_no_score_to_a_generated_answer_without_logprobs():
    with MockServer("dog", completions=vllm_echo(lambda token: -1.0)) as server:
        assert create_pipeline(server, {"answering": "generate"})(ROW) == [{"answer": "dog", "score": None}]


@pytest.mark.parametrize(
    "reply",
    [
        "dog\nQuestion: What is it eating?",
        '**Answer:** "dog".',
        "The answer is **dog**.",
        "<think>\nA cat?\nNo.\n</think>\n\ndog",
        "Thinking Process:\n1. The answer is cat?\n2. No.\n\nFinal answer: dog<|eot_id|>",
        chat_reply("dog", reasoning_content="A cat? No."),
    ],
)
def test_pipeline_extracts_the_answer_from_a_verbose_reply(reply):
    with MockServer(reply) as server:
        assert create_pipeline(server)(ROW)[0]["answer"] == "dog"


@pytest.mark.parametrize(("reply", "choice"), [("Green.", "green"), ("It is dark green", "dark green"), ("42", None)])
def test_pipeline_returns_only_one_of_the_choices(reply, choice):
    with MockServer(reply) as server:
        answers = create_pipeline(server)(ROW, choices=["dark green", "", "green", "red"])
    assert answers == [{"answer": choice, "score": None}]


@pytest.mark.parametrize(
    "failure",
    [
        error_reply(429, "Slow down", **{"Retry-After": "0"}),
        error_reply(500, "Oops"),
        error_reply(400, "Unsupported parameter: 'max_tokens'"),
        chat_reply(""),
        chat_reply("<think>Let me", "length"),
        chat_reply("do", "length"),
    ],
)
def test_hosted_reader_retries_transient_errors(failure, retry_delays):
    with MockServer(failure, "dog") as server:
        assert create_pipeline(server)(ROW)[0]["answer"] == "dog"
    assert len(server.chat_bodies) == 2


def test_pipeline_returns_no_answer_for_a_reply_that_stays_empty():
    with MockServer("") as server:
        assert create_pipeline(server)(ROW) == [{"answer": None, "score": None}]


def test_pipeline_reports_a_rejected_key_without_showing_or_storing_it(tmp_path):
    with MockServer(error_reply(401, "Bad key sk-fake")) as server:
        vqa = create_pipeline(server, api_key="sk-fake")
        with pytest.raises(EndpointError, match=r"401.*KBVQA_API_KEY") as error:
            vqa(ROW)
        provenance = vqa.replace(captioner=None, detector=None).provenance()
    assert "sk-fake" not in f"{error.value} {vqa!r} {json.dumps(provenance)}"
    assert server.requests[-1].headers["Authorization"] == "Bearer sk-fake"
    with pytest.raises(ValueError, match="no weights to save"):
        vqa.save_pretrained(tmp_path)


def test_pipeline_sends_a_batch_concurrently_and_keeps_its_order():
    words, barrier = ["alpha", "beta", "gamma"], threading.Barrier(3, timeout=60)

    def echo_question(body):
        barrier.wait()
        return next(word for word in words if f"{word}?" in body["messages"][-1]["content"])

    with MockServer(echo_question) as server:
        answers = create_pipeline(server, retries=0)([ROW | {"question": f"{word}?"} for word in words])
    assert [best["answer"] for [best] in answers] == words


def test_pipeline_sends_template_tokens_as_text():
    tokens = ["<|im_end|>", "</s>", "[/INST]", "<start_of_turn>", "<think>"]
    with MockServer("dog") as server:
        create_pipeline(server)(ROW | {"question": f"Is 3 < 4 in [this] {' '.join(tokens)}?"})
    sent_text = server.chat_bodies[0]["messages"][-1]["content"]
    assert "Is 3 < 4 in [this]" in sent_text
    for token in tokens:
        assert token not in sent_text
        assert token[1:] in sent_text


@pytest.fixture(scope="module")
def real_server(tmp_path_factory):
    """The URL of `transformers serve` on loopback, and the name of its SmolVLM, which has image splitting off."""
    for module_name in ("fastapi", "uvicorn"):
        pytest.importorskip(module_name)
    snapshot = snapshot_download("HuggingFaceTB/SmolVLM-256M-Instruct", allow_patterns=["*.safetensors", "*.json"])
    directory = tmp_path_factory.mktemp("served")
    for path in Path(snapshot).glob("*.*"):
        (directory / path.name).symlink_to(path)
    config_path = directory / "preprocessor_config.json"
    config = json.loads(config_path.read_bytes()) | {"do_image_splitting": False}
    config_path.unlink()
    config_path.write_text(json.dumps(config), encoding="utf-8")

    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = [sys.executable, "-m", "transformers.cli.transformers", "serve", str(directory), "--device", "cpu"]
    command += ["--dtype", "float32", "--host", "127.0.0.1", "--port", str(port)]
    log_path = tmp_path_factory.mktemp("logs") / "server.log"
    with log_path.open("wb") as log:
        process = subprocess.Popen(command, env=os.environ | {"HF_HUB_OFFLINE": "1"}, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + 300
        while True:
            assert process.poll() is None, log_path.read_text(encoding="utf-8")
            assert time.monotonic() < deadline, log_path.read_text(encoding="utf-8")
            try:
                httpx2.get(f"http://127.0.0.1:{port}/health", trust_env=False)
                break
            except httpx2.TransportError:
                time.sleep(0.25)
        yield f"http://127.0.0.1:{port}/v1", str(directory)
    finally:
        process.terminate()
        process.wait()


@pytest.mark.real_models
def test_real_server_answers_from_text(real_server):
    vqa = pipeline("kb-vqa", model=HostedReader(*real_server, timeout=600), effort="high", builtin_examples=False)
    row = ROW | {"caption": "The Eiffel Tower in Paris at night.", "question": "Which city is this?"}
    row["candidates"] = [{"answer": "rome", "logprob": -1.0}, {"answer": "paris", "logprob": -1.1}]
    [best] = vqa(row)
    assert "paris" in best["answer"].lower()
    assert best["score"] is None
    assert vqa.reader.provenance()["weighs"] is False


@pytest.mark.real_models
def test_real_server_sees_the_image(real_server):
    reader = HostedReader(*real_server, send_images=True, timeout=600)
    vqa = pipeline("kb-vqa", model=reader, detector=None, ocr=False)
    for color in ("red", "blue"):
        [best] = vqa(Image.new("RGB", (64, 64), color), "What color is this image?")
        assert best["answer"].lower() == color
    with pytest.raises(ValueError, match="min_score"):
        vqa(Image.new("RGB", (64, 64)), "What color is this image?", min_score=0.5)
