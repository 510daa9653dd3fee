"""Downloads from a local mock of the Hub, and the cache when it fails."""

import hashlib
import http.server
import json
import os
import subprocess
import sys
import threading
import uuid

import httpx2
import huggingface_hub
import numpy as np
import pytest
from huggingface_hub import constants, file_download

from kdjax import KdjaxError
from kdjax.formats import hub
from kdjax.teachers.libraries import load_text_module
from tests import helpers
from tests.text import tiny

COMMIT = "a" * 40
TEXTS = ["good ba", "bad"]


class HubHandler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        path = self.server.directory / self.path.rpartition("/")[2]
        status, error_code = self.server.failure or (200, None)
        if status == 200 and not path.is_file():
            status, error_code = 404, "EntryNotFound"
        content = path.read_bytes() if status == 200 else b""
        self.send_response(status)
        if error_code:
            self.send_header("X-Error-Code", error_code)
        if status == 200:
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def do_GET(self):
        self.do_HEAD()

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves `server.directory` as `server.repository_id`. `server.failure` replaces responses."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.directory, server.failure = tmp_path / "served", None
        server.repository_id = f"local/{uuid.uuid4().hex}"
        server.endpoint = f"http://127.0.0.1:{server.server_port}"
        server.directory.mkdir()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        template = server.endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", server.endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        huggingface_hub.close_session()
        yield server
        server.shutdown()
    huggingface_hub.close_session()


def download_snapshot(server):
    """Fills the cache as `hf download` does, with no record of which files do not exist."""
    for path in server.directory.iterdir():
        huggingface_hub.hf_hub_download(server.repository_id, path.name)


def fail_requests(monkeypatch, error):
    def raise_error(*_, **__):
        raise error

    monkeypatch.setattr(file_download, "get_hf_file_metadata", raise_error)


@pytest.mark.parametrize(
    "imports", ["import kdjax", "import huggingface_hub.constants, kdjax"], ids=["before", "after"]
)
def test_a_huge_timeout_is_capped_for_every_library(imports, server, tmp_path):
    (server.directory / "config.json").write_text("{}")
    environment = os.environ | {
        "HF_ENDPOINT": server.endpoint,
        "HF_HOME": str(tmp_path / "home"),
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_ETAG_TIMEOUT": "1500000000",
        "HF_HUB_DOWNLOAD_TIMEOUT": "7",
    }
    script = (
        f"{imports}; from huggingface_hub import constants, hf_hub_download\n"
        f"hf_hub_download({server.repository_id!r}, 'config.json')\n"
        "print(constants.HF_HUB_ETAG_TIMEOUT, constants.HF_HUB_DOWNLOAD_TIMEOUT)"
    )
    process = subprocess.run(
        [sys.executable, "-c", script],
        env=environment,
        cwd=helpers.ROOT,
        capture_output=True,
        text=True,
    )
    assert process.stdout.split() == ["86400", "7"], process.stderr


@pytest.mark.parametrize(
    "error", [None, OverflowError("timeout is too large"), httpx2.ProxyError("no route")]
)
def test_a_cached_snapshot_loads_offline_or_when_requests_fail(error, server, monkeypatch):
    tiny.saved(server.directory).save_pretrained(server.directory, max_shard_size="20KB")
    (server.directory / "model.safetensors").unlink(missing_ok=True)
    download_snapshot(server)
    if error:
        fail_requests(monkeypatch, error)
    else:
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    actual = tiny.opened(f"hf:{server.repository_id}", TEXTS)(TEXTS)
    np.testing.assert_array_equal(actual, tiny.opened(server.directory, TEXTS)(TEXTS))


def test_a_cached_model_that_transformers_runs_loads_when_requests_fail(server, monkeypatch):
    tiny.saved(server.directory, "ElectraForSequenceClassification")
    download_snapshot(server)
    fail_requests(monkeypatch, OverflowError("timeout is too large"))
    actual, expected = (
        load_text_module(hub.find(weights), None)(np.array(TEXTS, object)).detach()
        for weights in (f"hf:{server.repository_id}", str(server.directory))
    )
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        ((401, "GatedRepo"), "is gated; .* log in"),
        ((401, "RepoNotFound"), "does not exist or is private"),
        ((404, "RevisionNotFound"), "has no revision v1"),
        ((403, None), r"denied \(HTTP 403\); log in"),
        ((404, None), "has no config.json; check the name"),
        ((400, None), "download from .* failed"),
    ],
)
def test_an_error_names_what_the_hub_answered(failure, message, server):
    server.failure = failure
    with pytest.raises(KdjaxError, match=message):
        hub.find(f"hf:{server.repository_id}@v1")


def test_a_failed_request_is_not_blamed_on_the_name(server, monkeypatch):
    fail_requests(monkeypatch, OverflowError("timeout is too large"))
    with pytest.raises(KdjaxError, match="OverflowError: timeout is too large") as raised:
        hub.find(f"hf:{server.repository_id}")
    assert "name" not in str(raised.value)


def test_a_partial_snapshot_is_not_taken_for_a_whole_one(server, monkeypatch):
    (server.directory / "config.json").write_text(json.dumps({"model_type": "vit"}))
    download_snapshot(server)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(KdjaxError, match="is not cached, and HF_HUB_OFFLINE is set"):
        hub.find(f"hf:{server.repository_id}").weights()


def test_an_adapter_on_the_hub_is_found_without_a_config_json(server, tmp_path):
    tiny.saved(tmp_path / "base")
    config = {"peft_type": "LORA", "base_model_name_or_path": str(tmp_path / "base")}
    (server.directory / "adapter_config.json").write_text(json.dumps(config))
    repository = hub.find(f"hf:{server.repository_id}")
    assert (repository.revision, repository.base.folder) == (COMMIT, tmp_path / "base")
