"""Loads an OpenAI-compatible server at rising concurrency, and plots latency against throughput."""

import asyncio
import gc
import json
import os
import re
import tempfile
import time
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

import aiohttp
import numpy as np
from support.benchmarking import random_prompts, shape_artifact
from support.served import serving

import mlc_paged
from mlc_paged import arguments
from mlc_paged.errors import UserError
from mlc_paged.host import cpu_name
from mlc_paged.options import DEFAULT_MODEL
from mlc_paged.tuner.report import Report
from mlc_paged.tuner.shapes import SHAPES


@dataclass(frozen=True)
class Arguments:
    """Each stream sends completions one after another, with random token ids as prompts."""

    url: str | None = None
    """A server's base, as in http://127.0.0.1:8000/v1. Its key is read from OPENAI_API_KEY."""
    model: str = DEFAULT_MODEL
    """Without --url, this is served on loopback and compared with LLM.generate. The name
    llama-3.1-8b stands for that shape with dummy weights."""
    target: str = "auto"
    artifact_path: Path = Path("dist")
    streams: tuple[int, ...] = (1, 2, 4, 8, 16, 32)
    prompt_tokens: int = 32
    max_tokens: int = 128
    rounds: int = 1
    """Requests for each stream."""
    repeats: int = 1
    """Without --url, how often the server and LLM.generate take turns at the most streams."""
    output: Path | None = None
    """A JSON file for the results."""
    plot: Path | None = None
    """An image file."""


@dataclass
class Measurements:
    first_token_s: list[float] = field(default_factory=list)
    between_tokens_s: list[float] = field(default_factory=list)
    num_tokens: int = 0


async def _complete(
    session: aiohttp.ClientSession, url: str, body: dict[str, Any], into: Measurements
) -> None:
    """It parses only the last events, so as to take little from a server on the same cores."""
    times, tail = [time.perf_counter()], b""
    async with session.post(f"{url}/completions", json=body) as response:
        if response.status != 200:
            raise UserError(f"The server answered {response.status}: {await response.text()}")
        async for data in response.content.iter_any():
            times += [time.perf_counter()] * len(re.findall(rb'"text"\s*:', data))
            tail = tail[-2048:] + data
    last = json.loads(re.findall(rb"data: ?(\{.*)", tail)[-1])
    if not last.get("usage"):
        raise UserError(f"A stream ended without its usage: {last}")
    into.num_tokens += last["usage"]["completion_tokens"]
    into.first_token_s.append(times[1] - times[0])
    into.between_tokens_s += [later - earlier for earlier, later in pairwise(times[1:])]


async def load(url: str, streams: int, args: Arguments) -> dict[str, float]:
    headers = (
        {"Authorization": f"Bearer {os.environ.get('OPENAI_API_KEY', 'none')}"} if args.url else {}
    )
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(sock_read=600)
    async with aiohttp.ClientSession(
        connector=connector, headers=headers, timeout=timeout
    ) as session:
        async with session.get(f"{url}/models", raise_for_status=True) as response:
            model = (await response.json())["data"][0]["id"]
        body = {
            "model": model,
            "max_tokens": args.max_tokens,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        got = Measurements()

        async def stream() -> None:
            for prompt in random_prompts(args.rounds, args.prompt_tokens):
                await _complete(session, url, body | {"prompt": prompt}, got)

        gc.freeze()  # a full collection here would hold requests back for half a second
        started = time.perf_counter()
        await asyncio.gather(*(stream() for _ in range(streams)))
        row = {"streams": streams, "tokens_per_s": got.num_tokens / (time.perf_counter() - started)}
    for name, seconds in (
        ("first_token", got.first_token_s),
        ("between_tokens", got.between_tokens_s),
    ):
        row |= {
            f"{name}_p{p}_ms": 1e3 * float(np.percentile(seconds or [np.nan], p)) for p in (50, 99)
        }
    return row


def plot(rows: list[dict[str, float]], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    speeds = [row["tokens_per_s"] for row in rows]
    for axes, name in zip(figure.subplots(1, 2), ("between_tokens", "first_token"), strict=True):
        for p, style in ((50, "o-"), (99, ".--")):
            axes.plot(speeds, [row[f"{name}_p{p}_ms"] for row in rows], style, label=f"p{p}")
        for speed, row in zip(speeds, rows, strict=True):
            point = (speed, row[f"{name}_p50_ms"])
            axes.annotate(
                f"{row['streams']:.0f}", point, (4, -10), textcoords="offset points", size=8
            )
        axes.set(xlabel="tokens a second (labels: streams)", ylabel=f"{name.replace('_', ' ')}, ms")
        axes.set(xlim=0, ylim=0)
        axes.legend()
    figure.suptitle(title)
    figure.savefig(path, dpi=90)


def sweep(url: str, args: Arguments, report: Report) -> None:
    for streams in args.streams:
        report.add(**asyncio.run(load(url, streams, args)))
    if args.plot:
        plot(
            report.contents["rows"],
            f"{args.url or args.model} on {report.contents['machine']}",
            args.plot,
        )


def compare(args: Arguments) -> None:
    """Serves the model, and gives `LLM.generate` the same work as the most streams."""
    model, streams = args.model, max(args.streams)
    flags: dict[str, Any] = {
        "target": args.target,
        "artifact_path": args.artifact_path,
        "max_num_seqs": streams,
        "gpu_memory_utilization": 0.45,
    }
    if model in SHAPES:
        with tempfile.TemporaryDirectory() as scratch:
            artifact = shape_artifact(model, Path(scratch), args.target, args.artifact_path)
        if artifact is None:
            return
        model, flags["load_format"] = str(artifact), "dummy"
    llm = mlc_paged.LLM(model, **flags)

    def generate() -> float:
        prompts = [
            {"prompt_token_ids": ids}
            for ids in random_prompts(streams * args.rounds, args.prompt_tokens)
        ]
        started = time.perf_counter()
        llm.generate(prompts, mlc_paged.SamplingParams(max_tokens=args.max_tokens, ignore_eos=True))
        return len(prompts) * args.max_tokens / (time.perf_counter() - started)

    report = Report(args.output, llm._engine.executor.device.describe())
    generate()
    with serving(model, flags) as served:
        url = f"{served.url}/v1"
        sweep(url, args, report)
        pairs = [
            (asyncio.run(load(url, streams, args))["tokens_per_s"], generate())
            for _ in range(args.repeats)
        ]
    http, direct = np.median(pairs, axis=0)
    report.add(
        streams=streams, http_tokens_per_s=http, generate_tokens_per_s=direct, ratio=http / direct
    )


def main(args: Arguments) -> None:
    try:
        if args.url:
            sweep(args.url.rstrip("/"), args, Report(args.output, cpu_name()))
        else:
            compare(args)
    except aiohttp.ClientError as error:
        raise UserError(f"A request to the server failed: {error}") from None


if __name__ == "__main__":
    with arguments.reporting():
        main(arguments.parse(Arguments))
