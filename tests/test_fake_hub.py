"""The fake Hub rejects what the real one rejects, and serves the libraries' own clients."""

import datasets
import huggingface_hub
import pytest
from huggingface_hub.errors import HfHubHTTPError, RemoteEntryNotFoundError, RepositoryNotFoundError
from transformers import AutoConfig, AutoModelForCausalLM

pytest_plugins = ["tests.fake_hub"]


def test_fake_hub_scopes_commits_to_their_repository(fake_hub, tiny_reader):
    first, _ = (fake_hub.add_model(repo_id, tiny_reader) for repo_id in ("them/first", "them/second"))
    assert AutoConfig.from_pretrained("them/first", revision=first.commit).model_type == "llama"
    for revision in (first.commit, "no-such-branch"):
        with pytest.raises(huggingface_hub.errors.RevisionNotFoundError):
            huggingface_hub.hf_hub_download("them/second", "config.json", revision=revision)
    with pytest.raises(RemoteEntryNotFoundError):
        huggingface_hub.hf_hub_download("them/second", "missing.json")


def test_fake_hub_requires_token_for_private_repository(fake_hub, tiny_reader):
    fake_hub.add_model("me/private", tiny_reader, private=True)
    with pytest.raises(RepositoryNotFoundError):
        huggingface_hub.model_info("me/private", token=False)
    assert huggingface_hub.model_info("me/private").private
    assert [(request.authenticated, request.status) for request in fake_hub.requests] == [(False, 401), (True, 200)]


@pytest.mark.parametrize(("repo_id", "sdk", "status"), [("me/demo", "gradio", 402), ("them/page", "static", 403)])
def test_fake_hub_rejects_space(fake_hub, repo_id, sdk, status):
    with pytest.raises(HfHubHTTPError) as error:
        huggingface_hub.create_repo(repo_id, repo_type="space", space_sdk=sdk)
    assert error.value.response.status_code == status


def test_fake_hub_round_trips_models(fake_hub, tiny_reader):
    model = AutoModelForCausalLM.from_pretrained(tiny_reader)
    model.push_to_hub("pushed", revision="branch")
    huggingface_hub.create_repo("me/uploaded")
    huggingface_hub.upload_folder(repo_id="me/uploaded", folder_path=tiny_reader, path_in_repo="reader")
    for repo_id, kwargs in {"me/pushed": {"revision": "branch"}, "me/uploaded": {"subfolder": "reader"}}.items():
        assert AutoModelForCausalLM.from_pretrained(repo_id, **kwargs).lm_head.weight.equal(model.lm_head.weight)


@pytest.mark.parametrize("streaming", [False, True])
def test_fake_hub_round_trips_datasets(fake_hub, streaming):
    rows = [{"question": "What is this?"}, {"question": "Why?"}]
    datasets.Dataset.from_list(rows).push_to_hub("me/questions", private=True)
    assert list(datasets.load_dataset("me/questions", split="train", streaming=streaming)) == rows
