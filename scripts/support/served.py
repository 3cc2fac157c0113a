"""Runs `mlc-paged serve` on a free loopback port."""

import contextlib
import re
import subprocess
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import psutil

from mlc_paged.errors import UserError


@dataclass(frozen=True)
class Served:
    port: int
    process: psutil.Process
    log: list[str]  # its lines so far

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def resident_bytes(self) -> int:
        """Of all its processes. Pages that they share are counted once for each."""
        total = self.process.memory_info().rss
        for child in self.process.children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                # Until a child starts its own program, it shows all its parent's memory.
                if child.cmdline() != psutil.Process(child.ppid()).cmdline():
                    total += child.memory_info().rss
        return total


@contextlib.contextmanager
def serving(model: str, flags: dict[str, Any]) -> Iterator[Served]:
    """Its log is passed on to stderr, except for the line of each request."""
    words = [f"--{name}={value}" for name, value in flags.items()]
    command = [sys.executable, "-m", "mlc_paged", "serve", model, "--port=0", *words]
    log: list[str] = []

    def read_lines() -> Iterator[str]:
        for line in process.stderr or ():
            if not line.startswith("/"):
                print(line, end="", file=sys.stderr)
                log.append(line)
            yield line

    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        lines = read_lines()
        reader = threading.Thread(target=list, args=[lines])
        try:
            matches = (re.match(r"Serving .* on http://127.0.0.1:(\d+)", line) for line in lines)
            found = next(filter(None, matches), None)
            if found is None:
                raise UserError("The server did not start.")
            reader.start()
            yield Served(int(found[1]), psutil.Process(process.pid), log)
        finally:
            process.terminate()
            if reader.is_alive():
                reader.join()
