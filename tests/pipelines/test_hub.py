"""Loading from the Hub and pushing to it, through `kbvqa_hf.pipeline` and `transformers.pipeline`."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import transformers
from huggingface_hub import ModelCard, constants, hf_hub_download, snapshot_download

import kbvqa_hf
from kbvqa_hf import KBVQAConfig, KBVQAProcessor
from kbvqa_hf.retrieval.text_encoder import DEFAULT_TEXT_ENCODER
from kbvqa_hf.utils.hub import PINNED_FILES, PINNED_REVISIONS
from tests import default_models, tiny_models, tiny_vlms
from tests.checkpoints import CALIBRATION, compute_logprobs, load_pipeline, save_adapter, save_base_model
from tests.fake_hub import TOKEN

pytest_plugins = ["tests.fake_hub"]

SETTINGS = {"captioner": "them/captioner", "detector": "them/detector", "detector_size": None, "ocr": False}
SETTINGS |= {"caption_max_tokens": 2, "candidates": 2, "max_answer_tokens": 2, "effort": "high"}


@pytest.fixture(params=["kbvqa_hf", "transformers"])
def factory(request):
    return kbvqa_hf.pipeline if request.param == "kbvqa_hf" else transformers.pipeline


@pytest.fixture
def adapter(fake_hub, tiny_reader, tmp_path):
    """`them/adapter` on `them/base`. Its branch `old` has other weights. The client's cache is empty."""
    fake_hub.add_model("them/base", tiny_reader)
    logprobs = [compute_logprobs(save_adapter(tmp_path / str(seed), "them/base", seed=seed)) for seed in range(2)]
    repository = fake_hub.add_model("them/adapter", tmp_path / "0")
    repository.refs["old"] = repository.commit
    fake_hub.add_model("them/adapter", tmp_path / "1")
    shutil.rmtree(constants.HF_HUB_CACHE)
    fake_hub.requests.clear()
    return SimpleNamespace(repository=repository, old_logprobs=logprobs[0], logprobs=logprobs[1])


@pytest.fixture
def vision_models(fake_hub, tiny_captioner, tiny_detector):
    return [fake_hub.add_model("them/captioner", tiny_captioner), fake_hub.add_model("them/detector", tiny_detector)]


@pytest.fixture
def knowledge(fake_hub, image_paths, tmp_path, monkeypatch):
    """A catalog, with tiny retrieval models on the Hub under the default ids."""
    factories = {
        DEFAULT_TEXT_ENCODER: default_models.create_text_encoder,
        KBVQAConfig.reranker: default_models.create_reranker,
        KBVQAConfig.image_text_encoder: default_models.create_image_text_encoder,
    }
    for model_id, create in factories.items():
        repository = fake_hub.add_model(model_id, tiny_models.save(tmp_path / model_id, *create()))
        monkeypatch.setitem(PINNED_REVISIONS, model_id, repository.commit)
    return [
        {"name": name, "shelf": "top", "image": path} for name, path in zip(("cat", "kite"), image_paths, strict=False)
    ]


def list_cached_models(cache_directory):
    paths = Path(cache_directory).glob("models--*/snapshots/*/*.safetensors")
    return sorted({path.parents[2].name.removeprefix("models--").replace("--", "/") for path in paths})


def test_adapter_loads_by_id(adapter, factory):
    vqa = load_pipeline("them/adapter", factory)
    assert compute_logprobs(vqa) == pytest.approx(adapter.logprobs, abs=1e-3)
    assert vqa.reader.provenance()["revisions"]["them/adapter"] == adapter.repository.commit


@pytest.mark.parametrize("is_commit", [False, True])
def test_revision_applies_to_the_adapter_and_not_to_its_base(adapter, is_commit):
    vqa = load_pipeline("them/adapter", revision=adapter.repository.refs["old"] if is_commit else "old")
    assert compute_logprobs(vqa) == pytest.approx(adapter.old_logprobs, abs=1e-3)


def test_revisions_pins_every_model(fake_hub, adapter, vision_models, factory, noise_images):
    repositories = {repo_id: repository for (_, repo_id), repository in fake_hub.repos.items()}
    revisions = {
        repo_id: repository.refs.get("old", repository.commit) for repo_id, repository in repositories.items()
    }
    for repository in repositories.values():  # `main` loses its weights.
        repository.add_commit({name: data for name, data in repository.files.items() if name.endswith(".json")})
    vqa = load_pipeline("them/adapter", factory, revisions=revisions, **SETTINGS)
    assert vqa(noise_images[0], "Why?")[0]["answer"]
    provenance = vqa.provenance()
    assert provenance["revisions"] | provenance["reader"]["revisions"] == revisions


def test_revision_selects_a_full_model(fake_hub, tiny_reader, tmp_path, factory):
    repository = fake_hub.add_model("them/reader", tiny_reader)
    repository.refs["old"] = repository.commit
    fake_hub.add_model("them/reader", save_base_model(tmp_path, seed=1))
    vqa = load_pipeline("them/reader", factory, revision="old")
    assert compute_logprobs(vqa) == compute_logprobs(load_pipeline(tiny_reader))


def test_token_reaches_every_model(
    fake_hub, adapter, vision_models, knowledge, factory, noise_images, tmp_path, monkeypatch
):
    for repository in fake_hub.repos.values():
        repository.private = True
    monkeypatch.delenv("HF_TOKEN")
    with pytest.raises(OSError, match="token"):
        load_pipeline("them/adapter", factory)
    vqa = load_pipeline("them/adapter", factory, token=TOKEN, **SETTINGS)
    example = vqa.processor.describe(noise_images[1:2], ["What?"])[0].to_row() | {"answers": ["dog"]}
    assert vqa.replace(examples=[example])(noise_images[0], "Why?")[0]["answer"]
    assert vqa.replace(knowledge=knowledge)(noise_images[0], "Which shelf?")
    assert len(list_cached_models(constants.HF_HUB_CACHE)) == len(fake_hub.repos)
    vqa.save_pretrained(tmp_path / "saved")
    assert TOKEN not in f"{vqa!r}{vqa.processor!r}{vqa.provenance()}"
    assert not any(TOKEN.encode() in path.read_bytes() for path in (tmp_path / "saved").iterdir())


def test_processor_keeps_its_token_beside_the_pipelines_options(fake_hub, vision_models, tiny_reader, monkeypatch):
    vision_models[0].private = True
    monkeypatch.delenv("HF_TOKEN")
    processor = KBVQAProcessor(captioner="them/captioner", token=TOKEN)
    vqa = load_pipeline(tiny_reader, processor=processor, revisions={"them/captioner": "main"})
    assert vqa.processor.extractor.get_captioner()


@pytest.mark.parametrize("is_in_model_kwargs", [False, True])
def test_cache_dir_holds_every_model(
    fake_hub, adapter, vision_models, knowledge, factory, noise_images, tmp_path, is_in_model_kwargs
):
    kwargs = {"cache_dir": str(tmp_path / "cache")}
    vqa = load_pipeline(
        "them/adapter", factory, **{"model_kwargs": kwargs} if is_in_model_kwargs else kwargs, **SETTINGS
    )
    vqa(noise_images[0], "Why?")
    vqa.replace(knowledge=knowledge)(noise_images[0], "Which shelf?")
    assert list_cached_models(tmp_path / "cache") == sorted(repo_id for _, repo_id in fake_hub.repos)
    assert list_cached_models(constants.HF_HUB_CACHE) == []


def test_local_files_only_makes_no_request(fake_hub, adapter, vision_models, factory, noise_images):
    expected = load_pipeline("them/adapter", factory, **SETTINGS)(noise_images[0], "Why?")
    fake_hub.requests.clear()
    vqa = load_pipeline("them/adapter", factory, local_files_only=True, **SETTINGS)
    assert vqa(noise_images[0], "Why?") == expected
    assert vqa.provenance()
    with pytest.raises(OSError, match="couldn't find them in the cached files"):
        vqa.replace(detector="them/uncached")(noise_images[0], "Why?")
    assert fake_hub.requests == []


def test_local_files_only_makes_no_request_with_another_cache_dir(fake_hub, vision_models, tiny_reader, tmp_path):
    for repo_id in ("them/captioner", "them/detector"):
        snapshot_download(repo_id, cache_dir=tmp_path)
    fake_hub.requests.clear()
    extractor = load_pipeline(tiny_reader, cache_dir=tmp_path, local_files_only=True, **SETTINGS).processor.extractor
    extractor.get_captioner()
    extractor.get_detector()
    assert fake_hub.requests == []


@pytest.mark.parametrize("dtype", ["float32", "auto"])
def test_start_with_pinned_and_cached_models_makes_no_request(
    fake_hub, adapter, vision_models, noise_images, tmp_path, monkeypatch, dtype
):
    for (_, repo_id), repository in fake_hub.repos.items():
        monkeypatch.setitem(PINNED_REVISIONS, repo_id, repository.commit)
        monkeypatch.setitem(PINNED_FILES, repo_id, tuple(repository.files))
    for _ in ("downloading", "cached"):
        fake_hub.requests.clear()
        vqa = load_pipeline(tmp_path / "1", dtype=dtype, **SETTINGS)
        vqa(noise_images[0], "Why?")
        vqa.provenance()
    assert fake_hub.requests == []


def test_interrupted_download_of_a_pinned_model_is_completed(vision_models, monkeypatch):
    repository = vision_models[0]
    monkeypatch.setitem(PINNED_REVISIONS, "them/captioner", repository.commit)
    monkeypatch.setitem(PINNED_FILES, "them/captioner", tuple(repository.files))
    for name in repository.files.keys() - {"chat_template.jinja"}:
        hf_hub_download("them/captioner", name)
    captioner = KBVQAProcessor(captioner="them/captioner", dtype="float32").extractor.get_captioner()
    assert captioner.processor.chat_template


def test_every_pinned_model_lists_its_files():
    assert PINNED_FILES.keys() == PINNED_REVISIONS.keys()


def test_vlm_loads_by_id_and_downloads_no_other_model(fake_hub, factory, noise_images, tmp_path, monkeypatch):
    fake_hub.add_model("them/vlm", tiny_models.save(tmp_path, *tiny_vlms.create_qwen("qwen3_vl")), private=True)
    monkeypatch.delenv("HF_TOKEN")
    vqa = load_pipeline("them/vlm", factory, token=TOKEN, detector=None, ocr=False, candidates=2, effort="high")
    assert vqa(noise_images[0], "Why?", explain=True)[0]["answer"]
    vqa.processor.save_pretrained(tmp_path / "processor")
    assert all("them/vlm" in request.path for request in fake_hub.requests)


def test_auto_classes_load_an_adapter_by_id(adapter):
    processor = transformers.AutoProcessor.from_pretrained("them/adapter", revision="old")
    assert type(processor) is KBVQAProcessor
    model = transformers.AutoModelForCausalLM.from_pretrained("them/adapter")
    assert compute_logprobs(load_pipeline(model, processor=processor)) == pytest.approx(adapter.logprobs, abs=1e-3)


def test_pushed_pipeline_has_a_card_and_loads_with_the_same_logprobs(fake_hub, adapter, factory):
    load_pipeline("them/adapter").push_to_hub("me/pushed", private=True, tags=["mine"])
    repository = fake_hub.repos["model", "me/pushed"]
    card = ModelCard(repository.files["README.md"].decode())
    assert repository.private
    assert (card.data.base_model, card.data.tags) == ("them/base", ["kb-vqa", "mine"])
    assert 'pipeline("kb-vqa"' in card.text
    assert compute_logprobs(load_pipeline("me/pushed", factory)) == pytest.approx(adapter.logprobs, abs=1e-3)


def test_push_to_hub_uploads_the_checkpoints_own_card_while_it_holds(fake_hub, adapter):
    card = b"---\nlicense: mit\n---\nScores 50.\n\n![Loss](learning_curves.svg)\n"
    adapter.repository.add_commit(adapter.repository.files | {"README.md": card})
    vqa = load_pipeline("them/adapter")
    vqa.push_to_hub("me/same")
    vqa.replace(detector=None).push_to_hub("me/changed")
    assert fake_hub.repos["model", "me/same"].files["README.md"] == b"---\nlicense: mit\n---\nScores 50.\n\n"
    assert b"Scores 50" not in fake_hub.repos["model", "me/changed"].files["README.md"]


def test_pushed_full_model_replaces_the_repositorys_adapter(fake_hub, adapter, vqa, tmp_path):
    load_pipeline("them/adapter").push_to_hub("me/pushed")
    vqa.save_pretrained(tmp_path / "pushed", push_to_hub=True)
    assert compute_logprobs(load_pipeline("me/pushed")) == pytest.approx(compute_logprobs(vqa), abs=1e-3)


def test_calibration_follows_an_adapter_to_the_hub(adapter, tmp_path):
    calibrated = load_pipeline(tmp_path / "1", calibration=CALIBRATION).processor
    assert load_pipeline("them/adapter", processor=calibrated).processor.settings.calibration == CALIBRATION
    assert load_pipeline("them/adapter", revision="old", processor=calibrated).processor.settings.calibration == {}


def test_pushed_processor_has_a_card_and_loads_by_id(fake_hub, tiny_reader, factory):
    KBVQAProcessor(detector=None).push_to_hub("me/processor")
    assert b'processor="me/processor"' in fake_hub.repos["model", "me/processor"].files["README.md"]
    assert transformers.AutoProcessor.from_pretrained("me/processor").settings.detector is None
    assert load_pipeline(tiny_reader, factory, processor="me/processor").processor.settings.detector is None


def test_pushed_processor_keeps_the_card_of_an_existing_repository(fake_hub):
    KBVQAProcessor().push_to_hub("me/processor")
    repository = fake_hub.repos["model", "me/processor"]
    repository.add_commit(repository.files | {"README.md": b"My card."})
    KBVQAProcessor(ocr=False).push_to_hub("me/processor")
    assert repository.files["README.md"] == b"My card."


@pytest.mark.real_models
def test_default_pipeline_starts_without_a_request(request, monkeypatch):
    def start(factory):
        vqa = factory("kb-vqa", knowledge=["The cat is fed by Okafor."])
        vqa.processor.extractor.get_captioner()
        vqa.processor.extractor.get_detector()
        assert vqa.model.peft_config
        return vqa.provenance()

    expected, cache_directory = start(kbvqa_hf.pipeline), constants.HF_HUB_CACHE
    fake_hub = request.getfixturevalue("fake_hub")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", cache_directory)
    assert start(kbvqa_hf.pipeline) == expected
    assert start(transformers.pipeline) == expected
    assert fake_hub.requests == []
