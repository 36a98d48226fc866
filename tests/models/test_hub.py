"""Downloads, from a mock of the Hugging Face Hub on 127.0.0.1."""

import hashlib
import logging
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import msgspec
import pytest
import timm
import torch
from huggingface_hub import constants
from safetensors.torch import save as encode_tensors

import seewhy
from seewhy import defaults
from seewhy.errors import DownloadError, ModelError
from seewhy.models import hub
from seewhy.schemas import IntensityRange

REPOSITORY, WEIGHTS = "owner/name", "model.safetensors"
CONTENT = encode_tensors({"weight": torch.arange(100.0)})


class HubHandler(BaseHTTPRequestHandler):
    """Closes each connection, so that every request has to open one."""

    def do_HEAD(self):
        server = self.server
        repository, _, location = self.path[1:].partition("/resolve/")
        revision, _, filename = location.partition("/")
        content, headers = server.files.get((repository, filename)), {}
        server.requests.append((self.command, revision, filename))
        headers["X-Repo-Commit"] = revision if len(revision) == 40 else server.commit
        if content is None:
            is_repository = any(name == repository for name, _ in server.files)
            status, headers["X-Error-Code"] = 404, "EntryNotFound" if is_repository else "RepoNotFound"
        else:
            status = next(server.statuses[self.command], 200)
            is_large = filename.endswith(".safetensors")
            digest = hashlib.sha256(content) if is_large else hashlib.sha1(b"blob %d\0" % len(content) + content)
            headers |= {"ETag": f'"{digest.hexdigest()}"', "Retry-After": "3"}
        body = server.transform_body(content) if status == 200 else b""
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_GET = do_HEAD

    def log_message(self, *_):
        pass


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), HubHandler)
        self.files, self.requests, self.delays = {(REPOSITORY, WEIGHTS): CONTENT}, [], []
        self.statuses = {"HEAD": iter(()), "GET": iter(())}  # of the next responses; then 200
        self.commit, self.transform_body = "a" * 40, lambda content: content

    def publish_directory(self, directory):
        self.files = {(REPOSITORY, path.name): path.read_bytes() for path in Path(directory).iterdir()}

    def stop_serving(self):
        self.shutdown()
        self.server_close()


@pytest.fixture
def mock_hub(tmp_path, monkeypatch):
    server = MockHub()
    endpoint = f"http://127.0.0.1:{server.server_port}"
    for name, value in {
        "ENDPOINT": endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "hub"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
        "HF_HUB_ETAG_TIMEOUT": 30,
    }.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(time, "sleep", server.delays.append)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    server.stop_serving()


def flip_last_bit(content):
    return content[:-1] + bytes([content[-1] ^ 1])


def test_seewhy_model_opens_complete_online_and_offline(mock_hub, trained, predict_colors, tmp_path):
    original = seewhy.load(trained)
    preprocessing = msgspec.structs.replace(original.preprocessing, intensity_range=IntensityRange(10, 4000))
    original.replace(preprocessing=preprocessing, box_threshold=0.4).save(tmp_path / "model")
    mock_hub.publish_directory(tmp_path / "model")
    expected = predict_colors(tmp_path / "model")
    assert None in [prediction.label for prediction in expected]
    for _ in range(2):
        loaded = seewhy.load(f"hf-hub:{REPOSITORY}")
        assert (loaded.preprocessing, loaded.summary) == (preprocessing, original.summary)
        assert predict_colors(loaded) == expected
        mock_hub.stop_serving()
    assert not mock_hub.delays


def test_new_commit_is_used_unless_revision_is_given(mock_hub, trained, released_models):
    mock_hub.publish_directory(trained)
    seewhy.load(f"hf-hub:{REPOSITORY}")
    mock_hub.publish_directory(released_models / "frozen")
    mock_hub.commit = "b" * 40
    assert seewhy.load(f"hf-hub:{REPOSITORY}").labels == ["b", "g", "r"]
    assert seewhy.load(f"hf-hub:{REPOSITORY}@{'a' * 40}").labels == ["blue", "green", "red"]


@pytest.mark.parametrize("safe_serialization", [True, False])
def test_plain_timm_repository_opens_online_and_offline(mock_hub, tmp_path, safe_serialization):
    module = timm.create_model("test_resnet", num_classes=2)
    config = {"label_names": ["a", "b"]}
    timm.models.save_for_hf(module, tmp_path / "timm", config, safe_serialization=safe_serialization)
    mock_hub.publish_directory(tmp_path / "timm")
    for _ in range(2):
        loaded = seewhy.load(f"hf-hub:{REPOSITORY}")
        assert loaded.labels == ["a", "b"]
        torch.testing.assert_close(loaded.module.state_dict(), module.state_dict())
        mock_hub.stop_serving()


def test_default_backbone_is_requested_at_pinned_revision(mock_hub):
    mock_hub.files = {(f"timm/{defaults.BACKBONE}", WEIGHTS): CONTENT}
    mock_hub.statuses["GET"] = iter([403])
    with pytest.raises(DownloadError, match="403"):
        seewhy.load(defaults.BACKBONE)
    assert {revision for _, revision, _ in mock_hub.requests} == {"4610ca143709d58a633b6397a74412c2c3842454"}


def test_timm_name_is_downloaded_once_with_one_log_line(mock_hub, caplog, capfd):
    weights = timm.create_model("test_resnet").state_dict()
    mock_hub.files = {("timm/test_resnet.r160_in1k", WEIGHTS): encode_tensors(weights)}
    with caplog.at_level(logging.INFO, "seewhy"):
        seewhy.load("test_resnet")
        mock_hub.requests.clear()
        torch.testing.assert_close(seewhy.load("test_resnet").module.state_dict(), weights)
    assert caplog.messages == ["Downloading the weights of test_resnet, once."]
    assert not mock_hub.requests
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("method", ["HEAD", "GET"])
@pytest.mark.parametrize("status", [429, 503])
def test_temporary_failure_is_retried(mock_hub, method, status):
    mock_hub.statuses[method] = iter([status] * 2)
    assert hub.download_file(REPOSITORY, WEIGHTS).read_bytes() == CONTENT
    assert len(mock_hub.delays) == 2
    assert min(mock_hub.delays) >= 3  # Retry-After


@pytest.mark.parametrize("method", ["HEAD", "GET"])
@pytest.mark.parametrize("status", [403, 429, 503])
def test_persistent_failure_raises_download_error(mock_hub, method, status):
    mock_hub.statuses[method] = iter([status] * 100)
    with pytest.raises(DownloadError, match=str(status)):
        hub.download_file(REPOSITORY, WEIGHTS)
    assert bool(mock_hub.delays) == (status != 403)


def test_cached_file_is_used_without_retries_if_refresh_fails(mock_hub):
    path = hub.download_file(REPOSITORY, WEIGHTS)
    mock_hub.statuses["HEAD"] = iter([503] * 100)
    assert hub.download_file(REPOSITORY, WEIGHTS, refresh=True) == path
    assert not mock_hub.delays


@pytest.mark.parametrize("damage", [lambda content: content[:-8], flip_last_bit])
@pytest.mark.parametrize("filename", [WEIGHTS, "config.json"])
@pytest.mark.parametrize("revision", [None, "b" * 40])  # another revision shares the damaged blob
def test_damaged_cached_file_is_replaced(mock_hub, damage, filename, revision):
    mock_hub.files = {(REPOSITORY, filename): CONTENT}
    hub.download_file(REPOSITORY, filename).write_bytes(damage(CONTENT))
    assert hub.download_file(REPOSITORY, filename, revision).read_bytes() == CONTENT


def test_truncated_file_is_replaced_in_cache_without_symbolic_links(mock_hub):
    path = hub.download_file(REPOSITORY, WEIGHTS)
    path.unlink()
    path.write_bytes(CONTENT[:-8])
    assert hub.download_file(REPOSITORY, WEIGHTS).read_bytes() == CONTENT


def test_blob_in_shared_store_is_intact(mock_hub, tmp_path):
    path = hub.download_file(REPOSITORY, WEIGHTS)
    blob = path.resolve()
    blob.symlink_to(blob.rename(tmp_path / ("c" * 64)))  # the store names a file by its Xet hash
    mock_hub.stop_serving()
    assert hub.download_file(REPOSITORY, WEIGHTS) == path


def test_damaged_transfer_raises_download_error(mock_hub):
    mock_hub.transform_body = flip_last_bit
    with pytest.raises(DownloadError, match="damaged"):
        hub.download_file(REPOSITORY, WEIGHTS)


def test_unwritable_cache_raises_download_error(mock_hub, tmp_path):
    (tmp_path / "hub").write_text("a file")
    with pytest.raises(DownloadError, match="directory"):
        hub.download_file(REPOSITORY, WEIGHTS)


def test_download_succeeds_with_timeouts_that_overflow(mock_hub, monkeypatch):
    for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        monkeypatch.setattr(constants, name, 1_500_000_000)
    assert hub.download_file(REPOSITORY, WEIGHTS).read_bytes() == CONTENT


@pytest.mark.parametrize("name", ["hf-hub:owner/missing", "hf-hub:not a name", "hf-hub:"])
def test_unknown_repository_raises_download_error(mock_hub, name):
    with pytest.raises(DownloadError):
        seewhy.load(name)


def test_repository_without_config_raises_model_error(mock_hub):
    with pytest.raises(ModelError, match=r"config\.json"):
        seewhy.load(f"hf-hub:{REPOSITORY}")


@pytest.mark.parametrize("name", [f"hf-hub:{REPOSITORY}", "test_resnet"])
def test_unreachable_hub_raises_download_error_without_retries(mock_hub, name):
    mock_hub.stop_serving()
    with pytest.raises(DownloadError):
        seewhy.load(name)
    assert not mock_hub.delays
