import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from pathlib import Path

import openai
import psutil
import pytest

from tests.checkpoints import TINY, artifact_for
from tests.commands import ROOT, on_own_core

MODEL = "tiny"
ENDLESS = {"prompt": "a", "max_tokens": 1000, "ignore_eos": True}


def wait_for(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result


def is_gone(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def with_patch(folder, code):
    """An environment in which the server and its engine run `code` as they start."""
    (folder / "sitecustomize.py").write_text(code)
    return os.environ | {"PYTHONPATH": os.pathsep.join([str(folder), str(ROOT), *sys.path])}


class Server:
    """A real `mlc-paged serve` on a free loopback port."""

    def __init__(self, process, log):
        self.process, self.log = process, log
        wait_for(lambda: "Serving" in log.read_text() or process.poll() is not None)
        found = re.search(r"Serving .* on (http://127.0.0.1:(\d+))", log.read_text())
        assert found, log.read_text()
        self.url, self.port = found[1], int(found[2])
        self.headers = {}  # for `fetch` and `open_socket`
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1", api_key="none", max_retries=0, timeout=120
        )

    def fetch(self, path, body=None):
        """The status, and the body as text."""
        data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            request = urllib.request.Request(self.url + path, data, self.headers)
            with opener.open(request, timeout=120) as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()

    def open_socket(self, body, receive_bytes=None):
        """Sends a completion request, and leaves the reading to the caller."""
        data, connection = json.dumps(body).encode(), socket.socket()
        if receive_bytes:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_bytes)
        connection.connect(("127.0.0.1", self.port))
        headers = self.headers | {"Host": "x", "Content-Length": len(data)}
        head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        connection.sendall(f"POST /v1/completions HTTP/1.1\r\n{head}\r\n".encode() + data)
        return connection

    def engine(self):
        (process,) = psutil.Process(self.process.pid).children()
        return process

    def samples(self):
        lines = self.fetch("/metrics")[1].splitlines()
        pairs = (
            line.removeprefix("mlc_paged_").rsplit(" ", 1)
            for line in lines
            if not line.startswith("#")
        )
        return {name: float(value) for name, value in pairs}

    def metrics(self):
        """Added up over replicas."""
        totals = {}
        for labelled, value in self.samples().items():
            name = re.sub(r'\{replica="\w+"\}', "", labelled)
            totals[name] = totals.get(name, 0) + value
        return totals

    def wait_until_idle(self):
        names = ("num_requests_running", "num_requests_waiting", "kv_cache_used_blocks")
        wait_for(lambda: not any(map(self.metrics().get, names)))


@contextlib.contextmanager
def serving(artifact, *flags, env=None, tracebacks=0):
    command = [sys.executable, "-m", "mlc_paged", "serve", artifact, "--port", 0, *flags]
    with tempfile.TemporaryDirectory() as scratch, Path(scratch, "log").open("w") as log:
        process = subprocess.Popen(
            list(map(str, command)), cwd=ROOT, stdout=log, stderr=log, env=on_own_core(env)
        )
        try:
            yield Server(process, Path(log.name))
            logged = Path(log.name).read_text()
            assert logged.count("Traceback") == tracebacks, logged
        finally:
            process.kill()
            process.wait()


@pytest.fixture(scope="module")
def server(cpu):
    flags = [
        "--served-model-name",
        MODEL,
        "--num_blocks",
        200,
        "--max_num_batched_tokens",
        32,
        "--max_num_seqs",
        8,
    ]
    with serving(artifact_for(cpu, TINY), *flags) as running:
        yield running
