"""An in-memory Hugging Face Hub on loopback, as strict as the real one.

To use the fixture, put `pytest_plugins = ["tests.fake_hub"]` in a test module:

    def test_loads_by_id(fake_hub, tiny_reader):
        repository = fake_hub.add_model("them/reader", tiny_reader, private=True)
        AutoConfig.from_pretrained("them/reader", revision=repository.commit)
        assert all(request.authenticated for request in fake_hub.requests)

The client is logged in as `USER`, on a free account, and can write only under the names in `FakeHub.namespaces`.

PYTEST_DONT_REWRITE
"""

import hashlib
import json
import re
import threading
from base64 import b64decode
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit
from uuid import uuid4

import pytest
import yaml

TOKEN = "hf_fake_token_for_tests"
USER = "me"
LFS_SUFFIXES = (".safetensors", ".parquet", ".bin", ".pt", ".onnx", ".png", ".jpg")

REPOSITORY_PATH = r"/(?:(?P<type>dataset|space)s/)?(?P<id>[^/]+/[^/]+)"
API_ROUTE = re.compile(
    r"/api/(?P<type>model|dataset|space)s/(?P<id>[^/]+/[^/]+)"
    r"(?:/(?P<action>[\w-]+)(?:/(?P<revision>[^/]+)(?:/(?P<path>.*))?)?)?"
)
FILE_ROUTE = re.compile(REPOSITORY_PATH + r"/(?P<action>resolve)/(?P<revision>[^/]+)/(?P<path>.+)")
LFS_ROUTE = re.compile(REPOSITORY_PATH + r"\.git/info/(?P<action>lfs)/objects/batch")
WRITE_ACTIONS = {"preupload", "commit", "lfs", "branch", "tag", "settings"}


def compute_blob_id(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


class HubError(Exception):
    def __init__(self, status, message, code=None, headers=None):
        self.status, self.message = status, message
        self.headers = {"X-Error-Message": message, **({"X-Error-Code": code} if code else {}), **(headers or {})}


@dataclass
class Request:
    method: str
    path: str
    authenticated: bool
    status: int | None = None


@dataclass
class Repository:
    private: bool = False
    sdk: str | None = None
    commits: dict = field(default_factory=dict)
    """Maps each commit hash to its files. No two repositories share a hash."""
    refs: dict = field(default_factory=dict)
    """Maps each branch or tag to a commit hash."""

    @property
    def commit(self):
        return self.refs["main"]

    @property
    def files(self):
        """The contents of `main`, by path."""
        return self.commits[self.commit]

    def add_commit(self, files, branch="main"):
        """Point `branch` at a new commit that holds exactly `files`, and return its hash."""
        commit = hashlib.sha1(uuid4().bytes).hexdigest()
        self.commits[commit] = dict(files)
        self.refs[branch] = commit
        return commit

    def resolve_revision(self, revision):
        commit = self.refs.get(revision, revision)
        if commit not in self.commits:
            raise HubError(404, f"Invalid rev id: {revision}", "RevisionNotFound")
        return commit

    def list_entries(self, commit):
        files = self.commits[commit]
        directories = {str(parent) for path in files for parent in Path(path).parents[:-1]}
        return [{"type": "directory", "path": path, "oid": compute_blob_id(b"")} for path in sorted(directories)] + [
            {"type": "file", "path": path, "size": len(data), "oid": compute_blob_id(data)}
            for path, data in sorted(files.items())
        ]


class FakeHub(ThreadingHTTPServer):
    """The server, as a context manager.

    Attributes:
        repos: Maps `(repo_type, repo_id)` to a `Repository`.
        requests: Every `Request` received, in order.
        namespaces: The users and organizations that `TOKEN` can write to.
        paid_plan: Whether the account can create Spaces that are not static.
        invalid_card_text: A card that contains this text fails validation.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), HubRequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}
        self.requests = []
        self.namespaces = {USER}
        self.paid_plan = False
        self.invalid_card_text = None
        self.lfs_objects = {}
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *exception_info):
        self.shutdown()
        self.server_close()

    def add_repository(self, repo_type, repo_id, directory, private=False):
        """Commit the files under `directory` to `main`, creating the repository if necessary, and return it."""
        paths = [path for path in Path(directory).rglob("*") if path.is_file()]
        repository = self.repos.setdefault((repo_type, repo_id), Repository(private))
        repository.add_commit({path.relative_to(directory).as_posix(): path.read_bytes() for path in paths})
        return repository

    def add_model(self, repo_id, directory, private=False):
        return self.add_repository("model", repo_id, directory, private)

    def add_dataset(self, repo_id, directory, private=False):
        return self.add_repository("dataset", repo_id, directory, private)

    def get_repository_url(self, repo_type, repo_id):
        return f"{self.url}/{repo_id}" if repo_type == "model" else f"{self.url}/{repo_type}s/{repo_id}"

    def get_environment(self, home_directory):
        """Return the variables that point a subprocess at this server, with an empty cache."""
        return {
            "HF_ENDPOINT": self.url,
            "HF_TOKEN": TOKEN,
            "HF_HOME": str(home_directory),
            "HF_HUB_CACHE": str(home_directory / "hub"),
            "HF_DATASETS_CACHE": str(home_directory / "datasets"),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        }


class HubRequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        self.query = parse_qs(url.query)
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.authenticated = self.headers.get("Authorization") == f"Bearer {TOKEN}"
        self.record = Request(self.command, unquote(url.path), self.authenticated)
        self.server.requests.append(self.record)
        try:
            self.route_request(url.path)
        except HubError as error:
            body = {"error": error.message, "errors": [{"message": error.message}]}
            self.send_body(body, error.status, error.headers)

    do_HEAD = do_POST = do_PUT = do_GET

    def route_request(self, path):
        if "Authorization" in self.headers and not self.authenticated:
            raise HubError(401, "Invalid credentials in Authorization header")
        if path == "/api/validate-yaml":
            if self.server.invalid_card_text and self.server.invalid_card_text in json.loads(self.body)["content"]:
                raise HubError(400, "The metadata is not allowed")
            return self.send_body({})
        if path == "/api/whoami-v2":
            self.require_write_access(USER)
            organizations = [{"name": name} for name in self.server.namespaces - {USER}]
            return self.send_body(
                {"type": "user", "name": USER, "isPro": self.server.paid_plan, "orgs": organizations}
            )
        if path == "/api/repos/create":
            return self.create_repository(json.loads(self.body))
        if path == "/lfs-upload":
            self.server.lfs_objects[hashlib.sha256(self.body).hexdigest()] = self.body
            return self.send_body({})

        match = API_ROUTE.fullmatch(path) or FILE_ROUTE.fullmatch(path) or LFS_ROUTE.fullmatch(path)
        if not match:
            raise HubError(404, "Sorry, we can't find the page you are looking for.")
        route = {name: unquote(value) for name, value in match.groupdict().items() if value}
        self.repo_type, self.repo_id = route.get("type", "model"), route["id"]
        repository = self.server.repos.get((self.repo_type, self.repo_id))
        if not self.authenticated and (not repository or repository.private):
            # The client infers this code from a 401 only for an https URL.
            raise HubError(401, "Invalid username or password.", "RepoNotFound")
        if not repository:
            raise HubError(404, "Repository not found", "RepoNotFound")
        action = route.get("action", "revision")
        if action in WRITE_ACTIONS:
            self.require_write_access(self.repo_id.partition("/")[0])
        handle_action = getattr(self, f"handle_{action.replace('-', '_')}", None)
        if not handle_action:
            raise HubError(404, "Sorry, we can't find the page you are looking for.")
        return handle_action(repository, route.get("revision", "main"), route.get("path", ""))

    def require_write_access(self, namespace):
        if not self.authenticated:
            raise HubError(401, "Invalid username or password.")
        if namespace not in self.server.namespaces:
            raise HubError(403, f"You don't have the rights to write under the namespace {namespace}")

    def create_repository(self, payload):
        repo_type, namespace = payload.get("type", "model"), payload["organization"] or USER
        repo_id = f"{namespace}/{payload['name']}"
        self.require_write_access(namespace)
        if payload.get("sdk", "static") != "static" and not self.server.paid_plan:
            raise HubError(402, "Hosting Gradio and Docker Spaces requires a paid plan")
        body = {"url": self.server.get_repository_url(repo_type, repo_id)}
        if (repo_type, repo_id) in self.server.repos:
            return self.send_body(body | {"error": f"You already created this {repo_type} repo"}, 409)
        repository = Repository(payload.get("visibility") == "private", payload.get("sdk"))
        repository.add_commit({".gitattributes": b""})
        self.server.repos[repo_type, repo_id] = repository
        return self.send_body(body)

    def handle_revision(self, repository, revision, path):
        commit = repository.resolve_revision(revision)
        siblings = [{"rfilename": name} for name in repository.commits[commit]]
        info = {"id": self.repo_id, "private": repository.private, "sha": commit, "siblings": siblings}
        if header := re.match(rb"(?s)---\n(.*?)\n---", repository.commits[commit].get("README.md", b"")):
            info["cardData"] = yaml.safe_load(header[1])
        self.send_body(info)

    def handle_auth_check(self, repository, permission, path):
        if permission == "write":
            self.require_write_access(self.repo_id.partition("/")[0])
        self.send_body({})

    def handle_settings(self, repository, revision, path):
        repository.private = json.loads(self.body)["visibility"] == "private"
        self.send_body({})

    def handle_refs(self, repository, revision, path):
        branches = [
            {"name": name, "ref": f"refs/heads/{name}", "targetCommit": commit}
            for name, commit in repository.refs.items()
        ]
        self.send_body({"branches": branches, "tags": [], "converts": [], "pullRequests": []})

    def handle_branch(self, repository, branch, path):
        self.create_ref(repository, branch, json.loads(self.body).get("startingPoint", "main"))

    def handle_tag(self, repository, revision, path):
        self.create_ref(repository, json.loads(self.body)["tag"], revision)

    def create_ref(self, repository, name, revision):
        if name in repository.refs:
            raise HubError(409, f"Reference already exists: {name}")
        repository.refs[name] = repository.resolve_revision(revision)
        self.send_body({})

    def handle_tree(self, repository, revision, path):
        entries = repository.list_entries(repository.resolve_revision(revision))
        recursive = self.query.get("recursive", [""])[0].lower() == "true"
        pattern = re.escape(f"{path}/" if path else "") + (".+" if recursive else "[^/]+")
        children = [entry for entry in entries if re.fullmatch(pattern, entry["path"])]
        if path and not children:
            raise HubError(404, f"{path} does not exist on {revision}", "EntryNotFound")
        self.send_body(children)

    def handle_paths_info(self, repository, revision, path):
        entries = repository.list_entries(repository.resolve_revision(revision))
        self.send_body([entry for entry in entries if entry["path"] in parse_qs(self.body.decode())["paths"]])

    def handle_resolve(self, repository, revision, path):
        commit = repository.resolve_revision(revision)
        headers = {"X-Repo-Commit": commit}
        data = repository.commits[commit].get(path)
        if data is None:
            raise HubError(404, "Entry not found", "EntryNotFound", headers)
        headers["ETag"] = f'"{compute_blob_id(data)}"'
        if byte_range := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            start, end = int(byte_range[1]), min(int(byte_range[2] or len(data)), len(data) - 1)
            headers["Content-Range"] = f"bytes {start}-{end}/{len(data)}"
            return self.send_body(data[start : end + 1], 206, headers)
        return self.send_body(data, 200, headers)

    def handle_preupload(self, repository, revision, path):
        repository.resolve_revision(revision)
        paths = [file["path"] for file in json.loads(self.body)["files"]]
        modes = {path: "lfs" if path.endswith(LFS_SUFFIXES) else "regular" for path in paths}
        self.send_body({"files": [{"path": path, "uploadMode": modes[path], "shouldIgnore": False} for path in paths]})

    def handle_lfs(self, repository, revision, path):
        actions = {"upload": {"href": f"{self.server.url}/lfs-upload"}}
        objects = [lfs_object | {"actions": actions} for lfs_object in json.loads(self.body)["objects"]]
        self.send_body({"transfer": "basic", "objects": objects})

    def handle_commit(self, repository, branch, path):
        parent_commit = repository.resolve_revision(branch)
        files = dict(repository.commits[parent_commit])
        for operation in map(json.loads, self.body.splitlines()):
            value = operation["value"]
            match operation["key"]:
                case "header" if not parent_commit.startswith(value.get("parentCommit", "")):
                    raise HubError(412, "A commit has happened since. Please refresh and try again.")
                case "file":
                    files[value["path"]] = b64decode(value["content"])
                case "lfsFile":
                    files[value["path"]] = self.server.lfs_objects[value["oid"]]
                case "deletedFile" if files.pop(value["path"], None) is None:
                    raise HubError(404, "A file with this name doesn't exist", "EntryNotFound")
                case "deletedFolder":
                    prefix = value["path"].rstrip("/") + "/"
                    files = {name: data for name, data in files.items() if not name.startswith(prefix)}
        commit = repository.add_commit(files, branch)
        url = self.server.get_repository_url(self.repo_type, self.repo_id)
        self.send_body({"commitOid": commit, "commitUrl": f"{url}/commit/{commit}"})

    def send_body(self, body, status=200, headers=None):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.record.status = status
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def log_message(self, *args):
        pass


@pytest.fixture
def fake_hub(monkeypatch, tmp_path_factory):
    """A `FakeHub` that this process and its subprocesses use as the Hub, with an empty cache.

    `monkeypatch.delenv("HF_TOKEN")` logs out.
    """
    # These read the environment on import, so they are imported before it changes.
    import datasets
    import transformers.utils.hub
    from huggingface_hub import HfFileSystem, constants, hf_api

    home_directory = tmp_path_factory.mktemp("hf_home")
    with FakeHub() as hub:
        overrides = {
            constants: {
                "ENDPOINT": hub.url,
                "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
                "HF_HUB_CACHE": str(home_directory / "hub"),
                "HF_TOKEN_PATH": str(home_directory / "token"),
                "HF_HUB_OFFLINE": False,
                "HF_HUB_DISABLE_XET": True,
                "HF_HUB_DISABLE_TELEMETRY": True,
            },
            datasets.config: {
                "HF_ENDPOINT": hub.url,
                "HUB_DATASETS_URL": hub.url + "/datasets/{repo_id}/resolve/{revision}/{path}",
                "HF_DATASETS_CACHE": home_directory / "datasets",
                "HF_HUB_OFFLINE": False,
                # These two send requests to other hosts.
                "HF_UPDATE_DOWNLOAD_COUNTS": False,
                "USE_PARQUET_EXPORT": False,
            },
            hf_api.api: {"endpoint": hub.url},
            transformers.utils.hub.hf_api(): {"endpoint": hub.url},
        }
        for target, attributes in overrides.items():
            for name, value in attributes.items():
                monkeypatch.setattr(target, name, value)
        for name, value in hub.get_environment(home_directory).items():
            monkeypatch.setenv(name, value)
        yield hub
        HfFileSystem.clear_instance_cache()
