import os
import signal
import socket

import openai
import psutil
import pytest

from mlc_paged.server.launch import launched_early
from tests.checkpoints import TINY, artifact_for
from tests.commands import run
from tests.server.conftest import ENDLESS, serving, wait_for


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "counter", ["prompt_tokens_total", "generation_tokens_total"], ids=["prefill", "decode"]
)
def test_hanging_up_frees_everything(server, counter, stream):
    before, prompts = server.metrics()[counter], [[2 + i + 50 * stream] * 900 for i in range(40)]
    work = (
        {"prompt": prompts, "max_tokens": 1}
        if "prompt" in counter
        else ENDLESS | {"prompt": ["a"] * 12}
    )
    with server.open_socket(work | {"n": 3, "stream": stream}):
        wait_for(lambda: server.metrics()[counter] > before)
    server.wait_until_idle()
    assert server.metrics()[counter] - before < 36_000 / 3  # each is 36,000 tokens of work


@pytest.mark.parametrize("stream", [False, True])
def test_hanging_up_while_queued_never_starts_the_request(server, stream):
    def num_sequences():
        metrics = server.metrics()
        return metrics["num_requests_running"] + metrics["num_requests_waiting"]

    before = server.metrics()["prompt_tokens_total"]
    with server.open_socket(ENDLESS | {"n": 100}):
        wait_for(lambda: num_sequences() > 50)
        with server.open_socket({"prompt": ["queued"] * 99, "n": 3, "stream": stream}):
            wait_for(lambda: num_sequences() > 100)
        wait_for(lambda: num_sequences() <= 100)
    server.wait_until_idle()
    assert server.metrics()["prompt_tokens_total"] - before == 1


def test_a_client_that_stops_reading_is_cut_off(cpu):
    with serving(artifact_for(cpu, TINY)) as server:
        work = ENDLESS | {"prompt": ["a"] * 4, "n": 128, "stream": True}
        with server.open_socket(work, receive_bytes=1024):
            wait_for(lambda: server.metrics()["generation_tokens_total"])
            server.wait_until_idle()
            assert server.metrics()["generation_tokens_total"] < 512_000 / 2
            assert server.fetch("/v1/completions", {"prompt": "a"})[0] == 200


def test_the_key_and_the_bounded_queue(cpu):
    environment = os.environ | {"MLC_PAGED_API_KEY": "sesame"}
    with serving(
        artifact_for(cpu, TINY), "--max_num_seqs", 1, "--max_queue_size", 40, env=environment
    ) as server:
        with pytest.raises(openai.AuthenticationError):
            server.client.models.list()
        assert server.fetch("/v1/completions", b"{")[0] == 401
        assert server.fetch("/health")[0] == 200
        create = server.client.with_options(api_key="sesame").completions.create
        with (
            create(
                model="tiny",
                prompt="a",
                n=41,
                max_tokens=1000,
                stream=True,
                extra_body={"ignore_eos": True},
            ),
            pytest.raises(openai.RateLimitError),
        ):
            create(model="tiny", prompt="a", n=30)
        server.wait_until_idle()
        assert len(create(model="tiny", prompt="a", n=30).choices) == 30


def test_sigterm_drains_running_requests(machine):
    with serving(artifact_for(machine, TINY), "--max_num_seqs", 2, "--num_blocks", 999) as server:
        engine = server.engine()
        stream = server.client.completions.create(
            model="tiny",
            prompt="a",
            n=8,
            max_tokens=1000,
            stream=True,
            extra_body={"ignore_eos": True},
        )
        next(stream)
        for process in (server.process, engine):  # as a signal to their group would
            process.send_signal(signal.SIGTERM)
        assert [chunk.choices[0].finish_reason for chunk in stream].count("length") == 8
        assert server.process.wait(30) == 0
        assert not engine.is_running()


def press_ctrl_c_twice(server):
    server.process.send_signal(signal.SIGINT)
    http = psutil.Process(server.process.pid)
    wait_for(lambda: all(c.status != psutil.CONN_LISTEN for c in http.net_connections()))
    server.process.send_signal(signal.SIGINT)


def test_a_second_ctrl_c_stops_at_once_with_no_traceback(cpu):
    with serving(artifact_for(cpu, TINY), "--max_num_seqs", 1) as server:
        engine = server.engine()
        stream = server.client.completions.create(
            model="tiny",
            prompt="a",
            n=128,
            max_tokens=1000,
            stream=True,
            extra_body={"ignore_eos": True},
        )
        next(stream)
        press_ctrl_c_twice(server)
        assert server.process.wait(30) == 0
        assert not engine.is_running()
        log = server.log.read_text()
        assert "abort" in log
        assert "Traceback" not in log


def test_a_second_ctrl_c_closes_a_request_that_has_no_reply_yet(cpu):
    with (
        serving(artifact_for(cpu, TINY), "--max_num_seqs", 1) as server,
        server.open_socket(ENDLESS | {"n": 128}) as client,
    ):
        wait_for(lambda: server.metrics()["num_requests_running"])
        press_ctrl_c_twice(server)
        assert server.process.wait(30) == 0
        assert client.recv(1024) == b""


def test_start_up_errors_are_one_message(cpu):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        result = run("-m", "mlc_paged", "serve", "/no/such/model", "--port", busy.getsockname()[1])
    assert result.returncode == 1
    assert result.stderr.startswith("error: Cannot listen on 127.0.0.1")
    result = run(
        "-m", "mlc_paged", "serve", artifact_for(cpu, TINY), "--port", 0, "--num_blocks", 2**23
    )
    assert result.returncode == 1
    formats, error = result.stderr.splitlines()
    assert formats.startswith("Tool calls:")
    assert error.startswith("error: num_blocks=8388608 would take")


def test_an_early_engine_ends_with_a_server_that_never_uses_it():
    with launched_early() as early:
        pass
    assert early.process.returncode == -signal.SIGKILL
    with launched_early() as early:
        early.connection.close()  # as when the server is killed
        assert early.process.wait(60) == 0


def test_serving_loads_neither_torch_nor_the_compiler(server):
    assert server.fetch("/v1/completions", {"prompt": "a", "regex": "a+b"})[0] == 200
    for process in psutil.Process(server.process.pid), server.engine():
        files = " ".join(mapped.path for mapped in process.memory_maps())
        assert "libtorch" not in files
        assert "libtvm_compiler" not in files
