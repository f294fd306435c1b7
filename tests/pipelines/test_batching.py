"""An answer depends on its image and question alone, shared work is done once, and memory is bounded."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count, islice

import pytest
from PIL import Image

from kbvqa_hf import pipeline
from kbvqa_hf.pipelines import batching, kbvqa
from kbvqa_hf.vision.vlm import IMAGE_CACHE_SIZE

QUESTIONS = ["What is this?", "Which country is the person with the green dog from?"]


@pytest.fixture(scope="module")
def create_pipeline(tiny_reader, tiny_components, tiny_detector):
    """Each pipeline starts with empty caches."""
    settings = {**tiny_components, "detector": tiny_detector, "detector_threshold": 0, "detector_size": None}
    return partial(pipeline, "kb-vqa", model=tiny_reader, effort="high", top_k=3, **settings)


@pytest.fixture(scope="module")
def rows(noise_images):
    rows = [{"image": image, "question": question} for question in QUESTIONS for image in noise_images[:2]]
    return [*rows, {"image": noise_images[2], "question": QUESTIONS[0], "choices": ["red", "the cat"]}]


@pytest.fixture(scope="module")
def unbatched_results(create_pipeline, rows):
    vqa = create_pipeline()
    results = [[answer | {"score": pytest.approx(answer["score"], rel=1e-3)} for answer in vqa(row)] for row in rows]
    assert results[0] != vqa(rows[1])
    assert results[0] != vqa(rows[2])
    return results


def test_answer_is_independent_of_its_batch(create_pipeline, rows, unbatched_results):
    assert create_pipeline()(rows) == unbatched_results
    assert list(create_pipeline()(reversed(rows), batch_size=2)) == unbatched_results[::-1]


def test_answer_is_independent_of_other_threads(create_pipeline, rows, unbatched_results):
    with ThreadPoolExecutor(4) as executor:
        assert list(executor.map(create_pipeline(), rows * 2)) == unbatched_results * 2


@pytest.mark.parametrize(("component", "interrupted_passes"), [("captioner", [0, 3]), ("reader", [0])])
def test_answer_is_independent_of_an_interrupted_call(
    create_pipeline, rows, unbatched_results, component, interrupted_passes
):
    vqa = create_pipeline()
    owner = vqa.reader if component == "reader" else vqa.processor.extractor.get_captioner()
    assert owner.decoder  # Its verification must not be the call that is interrupted.

    def interrupt(pass_indices, interrupted_index, *_):
        if next(pass_indices) == interrupted_index:
            raise KeyboardInterrupt

    for index in interrupted_passes:
        hook = owner.model.get_decoder().layers[-1].register_forward_pre_hook(partial(interrupt, count(), index))
        with hook, pytest.raises(KeyboardInterrupt):
            vqa(rows)
    assert vqa(rows) == unbatched_results


def test_answer_is_independent_of_a_paths_earlier_content(create_pipeline, rows, unbatched_results, tmp_path):
    vqa, path = create_pipeline(), tmp_path / "frame.png"

    def iter_frames():
        for row in rows[:2]:
            row["image"].save(path)
            yield path

    assert [vqa(frame, QUESTIONS[0]) for frame in iter_frames()] == unbatched_results[:2]
    assert list(vqa(iter_frames(), QUESTIONS[0])) == unbatched_results[:2]


def test_answer_is_independent_of_an_images_earlier_pixels(create_pipeline, rows, unbatched_results):
    vqa, image = create_pipeline(), rows[1]["image"].copy()
    image.paste("red", (0, 0, 60, 60))
    assert vqa(image, QUESTIONS[0]) != unbatched_results[1]
    image.paste(rows[1]["image"])
    assert vqa(image, QUESTIONS[0]) == unbatched_results[1]


def test_each_image_is_decoded_encoded_and_detected_once(create_pipeline, rows, monkeypatch):
    vqa, calls, load_image = create_pipeline(device="cpu"), [], batching.load_image
    extractor = vqa.processor.extractor
    monkeypatch.setattr(batching, "load_image", lambda source: calls.append("decode") or load_image(source))
    extractor.get_captioner().model.model.vision_model.encoder.register_forward_hook(lambda *_: calls.append("encode"))
    extractor.get_detector().model.register_forward_hook(lambda *_: calls.append("detect"))
    vqa(rows, batch_size=3, return_evidence=True)
    assert sorted(calls) == sorted(["decode", "encode", "detect"] * 3)


def test_reader_prefills_the_shared_prefix_once(create_pipeline, rows):
    vqa, lengths = create_pipeline(), []
    assert vqa.reader.decoder
    vqa.model.model.layers[0].register_forward_pre_hook(lambda _, args: lengths.append(args[0].shape[1]))
    best, *_ = vqa(rows[0], return_evidence=True)
    first_token_count = sum(lengths)
    lengths.clear()
    vqa(rows[0])
    assert first_token_count - sum(lengths) > best["evidence"]["prompt_tokens"] / 2


def test_endless_iterator_is_read_one_batch_at_a_time(echo_pipeline, image_paths):
    indices = count()
    answers = echo_pipeline(({"image": image_paths[0], "question": f"{index}?"} for index in indices), batch_size=2)
    assert list(islice(answers, 3)) == [(0, "0?"), (0, "1?"), (0, "2?")]
    assert next(indices) == 4


def test_long_list_holds_few_decoded_images_at_any_batch_size(echo_pipeline, noise_images, monkeypatch):
    live_images, live_counts, load_image = weakref.WeakSet(), [], batching.load_image

    def load_and_count(source):
        live_images.add(image := load_image(source))
        live_counts.append(len(live_images))
        return image

    monkeypatch.setattr(batching, "load_image", load_and_count)
    images = [Image.new("RGB", (noise_images[0].width, 1), (index % 256, index // 256, 0)) for index in range(2000)]
    assert len(echo_pipeline(images, QUESTIONS, batch_size=5000)) == 4000
    assert len(live_counts) == 2000
    assert max(live_counts) <= IMAGE_CACHE_SIZE + batching.PREFETCHED_IMAGES + 2


def test_answered_images_are_freed(vqa, noise_images, monkeypatch):
    references, load_image = [], batching.load_image

    def load_and_track(source):
        references.append(weakref.ref((image := load_image(source)).image))
        return image

    monkeypatch.setattr(batching, "load_image", load_and_track)
    answers = vqa(noise_images, QUESTIONS[0], return_evidence=True)
    gc.collect()
    assert len(answers) == len(references)
    assert not any(reference() for reference in references)


@pytest.mark.parametrize("progress", [True, False])
def test_progress_option_controls_the_bar(echo_pipeline, image_paths, monkeypatch, capsys, progress):
    create_bar = partial(kbvqa.tqdm, mininterval=0)
    monkeypatch.setattr(kbvqa, "tqdm", lambda **options: create_bar(**{**options, "delay": 0}))
    echo_pipeline(image_paths, QUESTIONS[0], batch_size=2, progress=progress)
    assert ("4/4" in capsys.readouterr().err) == progress
