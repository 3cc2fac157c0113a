import json
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from tests.checkpoints import TINY, artifact_for
from tests.server.conftest import ENDLESS, is_gone, serving, wait_for, with_patch

GREEDY = {"prompt": "a", "temperature": 0}


def text_of(server):
    status, text = server.fetch("/v1/completions", GREEDY)
    assert status == 200, text
    return json.loads(text)["choices"][0]["text"]


def wait_until_healthy(server):
    wait_for(lambda: server.fetch("/health")[0] == 200)


@pytest.mark.parametrize(
    ("number", "cause"),
    [(signal.SIGKILL, "killed by SIGKILL"), (signal.SIGSTOP, "has not answered for 10 s")],
    ids=["killed", "stopped"],
)
def test_a_failed_engine_ends_every_request_and_is_replaced(machine, number, cause):
    flags = ["--max_num_seqs", 1, "--num_blocks", 200]
    with serving(artifact_for(machine, TINY), *flags) as server, ThreadPoolExecutor(1) as pool:
        want = text_of(server)
        stream = server.client.completions.create(
            model="tiny",
            prompt="a",
            n=99,
            max_tokens=1000,
            stream=True,
            extra_body={"ignore_eos": True},
        )
        whole = pool.submit(server.fetch, "/v1/completions", ENDLESS)
        wait_for(lambda: server.metrics()["num_requests_waiting"])
        before, engine = server.metrics(), server.engine()
        engine.send_signal(number)
        with pytest.raises(openai.APIError, match="engine has failed"):
            list(stream)
        status, text = server.fetch("/health")
        assert (status, "a new one is starting" in text) == (503, True)
        assert whole.result()[0] == 503
        assert server.metrics()["num_requests_running"] == 0

        wait_until_healthy(server)
        assert text_of(server) == want
        assert not engine.is_running()
        assert cause in server.log.read_text()
        after = server.metrics()
        assert after["engine_restarts_total"] == 1
        assert after["generation_tokens_total"] > before["generation_tokens_total"]
        assert after["kv_cache_used_blocks"] == 0


SLOW_PREFILL = """
import time
from mlc_paged.runtime.executor import Executor
from mlc_paged.server import engine_process
engine_process.MAX_SILENCE_S = 4
launch = Executor.launch
def slowly(self, which, spans, *rest):
    if spans[0].tokens[0] == 99:
        time.sleep(len(spans[0].tokens))
    if spans[0].tokens[0] == 98:
        raise RuntimeError("the device is gone")
    return launch(self, which, spans, *rest)
Executor.launch = slowly
"""


def test_a_long_step_is_no_hang_until_its_own_timeout(cpu, tmp_path):
    environment = with_patch(tmp_path, SLOW_PREFILL)
    flags = ["--step_timeout_s", 8]
    with serving(artifact_for(cpu, TINY), *flags, env=environment, tracebacks=1) as server:
        assert server.fetch("/v1/completions", {"prompt": [99] * 6, "max_tokens": 1})[0] == 200
        assert server.fetch("/v1/completions", {"prompt": [99] * 500})[0] == 503
        assert "A step has taken over 8 s" in server.log.read_text()
        wait_until_healthy(server)
        assert server.fetch("/v1/completions", {"prompt": [98]})[0] == 503
        assert "The engine raised RuntimeError('the device is gone')" in server.log.read_text()


def test_after_repeated_failures_the_server_exits_with_the_cause(cpu, tmp_path):
    artifact = shutil.copytree(artifact_for(cpu, TINY), tmp_path / "artifact")
    with serving(artifact, "--max_engine_restarts", 2) as server:
        next(artifact.glob("weights-*")).unlink()
        server.engine().kill()
        assert server.process.wait(60) == 1
        last = server.log.read_text().splitlines()[-1]
    assert last.startswith("error: The engine has failed")
    assert "--max_engine_restarts is 2." in last
    assert "weights-" in last


def test_the_engine_and_its_helpers_end_with_a_killed_server(cpu):
    with serving(artifact_for(cpu, TINY)) as server:
        assert server.fetch("/v1/completions", {"prompt": "a", "regex": "b+"})[0] == 200
        family = psutil.Process(server.process.pid).children(recursive=True)
        assert len(family) == 2
        server.process.kill()
        wait_for(lambda: all(map(is_gone, family)), timeout_s=10)
