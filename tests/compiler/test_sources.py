"""Adapters beside a checkpoint, and downloads that fail."""

import contextlib
import hashlib
import json
import os
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from mlc_paged.compiler.build import build
from mlc_paged.options import BuildOptions
from tests.checkpoints import TINY
from tests.commands import run
from tests.server.conftest import serving

COMMIT = "a" * 40
# The part of a build that downloads. The rest would spend seconds on importing transformers.
FETCH = """
from mlc_paged import cli
from mlc_paged.compiler.checkpoints import open_checkpoint
with cli.reporting():
    open_checkpoint("someone/tiny").fetch_weights()
"""


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(TINY.folder, tmp_path / "tiny")


@contextlib.contextmanager
def hub_of(folder, broken):
    """Serves a folder as any repository. The files in `broken` end after their headers."""

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            path = self.path.partition("?")[0]
            name = path.rpartition("/")[2]
            if "/resolve/" in path:
                body = (folder / name).read_bytes()
            elif "/tree/" in path:
                sizes = {file.name: file.stat().st_size for file in folder.iterdir()}
                files = [{"type": "file", "path": n, "size": s, "oid": n} for n, s in sizes.items()]
                body = json.dumps(files).encode()
            else:
                body = json.dumps({"id": "someone/tiny", "sha": COMMIT}).encode()
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", hashlib.sha256(body).hexdigest())
            self.end_headers()
            if self.command == "GET" and name not in broken:
                self.wfile.write(body)

        do_GET = do_HEAD

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextlib.contextmanager
def environment_with_hub(folder, broken=()):
    with hub_of(folder, broken) as endpoint:
        yield os.environ | {
            "HF_ENDPOINT": endpoint,
            "HF_HOME": str(folder.parent / "home"),
            "HF_HUB_CACHE": str(folder.parent / "hub"),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "NO_PROXY": "127.0.0.1",
        }


def fetch_from_hub(folder, broken=()):
    with environment_with_hub(folder, broken) as env:
        return run("-c", FETCH, env=env)


@pytest.mark.parametrize("name", ["adapter_config.json", "adapter_model.safetensors"])
def test_an_adapter_is_refused_even_where_the_base_is_built_already(folder, tmp_path, name):
    options = BuildOptions(target="cpu", artifact_path=tmp_path, convert_weights_only=True)
    built = build(str(folder), options)
    (folder / name).write_text("{}")
    with pytest.raises(ValueError, match=rf"LoRA adapter \({name}\).*To merge it.*move"):
        build(str(folder), options)
    (folder / name).unlink()
    assert build(str(folder), options) == built


def test_an_adapter_on_the_hub_is_refused_before_the_weights_are_fetched(folder):
    (folder / "adapter_config.json").write_text("{}")
    message = fetch_from_hub(folder).stderr.splitlines()[-1]
    assert message.startswith("error: someone/tiny has a LoRA adapter")
    assert "hf download someone/tiny --exclude 'adapter_*'" in message
    assert not list(folder.parent.glob("hub/**/*.safetensors"))


def test_a_download_that_breaks_off_gives_one_message_and_can_be_run_again(folder):
    result = fetch_from_hub(folder, broken={"model.safetensors"})
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    assert result.stderr.count("error: ") == 1
    assert "error: The download of someone/tiny broke off" in result.stderr
    assert fetch_from_hub(folder).returncode == 0


def test_a_cache_without_the_files_that_tokenizer_json_replaces_serves_offline(folder):
    for name in ("vocab.json", "merges.txt"):
        (folder / name).write_text("{}")
    with environment_with_hub(folder) as env:
        assert run("-c", FETCH, env=env).returncode == 0
    (snapshot,) = folder.parent.glob("hub/*/snapshots/*")
    for name in ("vocab.json", "merges.txt"):
        (snapshot / name).unlink(missing_ok=True)
    result = run("-c", FETCH, env=env | {"HF_HUB_OFFLINE": "1"})
    assert result.returncode == 0, result.stderr


def test_without_tokenizer_json_the_older_vocabulary_is_fetched(folder):
    (folder / "tokenizer.json").unlink()
    for name in ("vocab.json", "merges.txt"):
        (folder / name).write_text("{}")
    assert fetch_from_hub(folder).returncode == 0
    fetched = {path.name for path in folder.parent.glob("hub/*/snapshots/*/*")}
    assert {"vocab.json", "merges.txt"} <= fetched


def test_an_artifact_from_the_hub_answers_to_its_id(folder, tmp_path):
    flags = ["--model", "someone/tiny", "--target", "cpu", "--artifact_path", tmp_path / "dist"]
    with environment_with_hub(folder) as env:
        flags += ["--download_dir", tmp_path / "downloads"]
        built = run("-m", "mlc_paged", "build", *flags, env=env)
    assert list(tmp_path.glob("downloads/**/*.safetensors"))
    assert not list(tmp_path.glob("hub/**/*.safetensors"))
    with serving(built.stdout.strip()) as server:
        body = {"prompt": "a", "max_tokens": 1}
        for name, status in (("someone/tiny", 200), ("other/tiny", 404)):
            assert server.fetch("/v1/completions", body | {"model": name})[0] == status
