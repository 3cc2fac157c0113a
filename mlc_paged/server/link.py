"""The link between the server and its engine's process, and the messages that cross it.

It is a socket pair, so nothing listens and each side sees at once when the other has gone. A
message is its length and then its pickle. The server's end is an asyncio stream, which waits for
whole messages and gives back-pressure both ways. The engine's end is a blocking file.
"""

import asyncio
import pickle
import socket
import struct
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlc_paged.engine.messages import Delta, Request
from mlc_paged.options import ChatOptions, EngineOptions

HEARTBEAT_INTERVAL_S = 1.0

_LENGTH = struct.Struct("!Q")


@dataclass(frozen=True)
class Start:
    artifact: Path
    options: EngineOptions
    chat: ChatOptions | None = None  # for the server's side
    ray_address: str | None = None  # of the cluster for a sharded model's ranks


@dataclass(frozen=True)
class Submit:
    """The prompts of one call, which is known by the first one's id. All are accepted, or none."""

    requests: list[Request]
    is_streamed: bool


@dataclass(frozen=True)
class Cancel:
    request_ids: range  # of one call


@dataclass(frozen=True)
class StopChoice:
    request_id: int
    index: int


@dataclass(frozen=True)
class Ready:
    max_length: int  # of a prompt and its output
    max_seqs: int  # `max_num_seqs`, or the default that the engine chose
    stats: dict[str, float]


@dataclass(frozen=True)
class Heartbeat:
    step_s: float  # how long the present step has taken so far


@dataclass(frozen=True)
class Verdict:
    call_id: int
    refusal: Exception | None  # a `UserError`, or a `RuntimeError` for a fault of our own


@dataclass(frozen=True)
class Progress:
    deltas: list[Delta]
    stats: dict[str, float]


@dataclass(frozen=True)
class Failed:
    """The engine's last message."""

    cause: str


ToEngine = Start | Submit | Cancel | StopChoice
FromEngine = Ready | Heartbeat | Verdict | Progress | Failed


def _frame(message: ToEngine | FromEngine) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(data)) + data


class ServerEnd:
    """Raises `EOFError` or `OSError` once the engine has gone."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    @classmethod
    async def open(cls, connection: socket.socket) -> "ServerEnd":
        return cls(*await asyncio.open_unix_connection(sock=connection))

    async def receive(self) -> FromEngine:
        """While nobody calls this, the buffers fill and the engine waits."""
        (length,) = _LENGTH.unpack(await self._reader.readexactly(_LENGTH.size))
        return pickle.loads(await self._reader.readexactly(length))

    def send(self, message: ToEngine) -> None:
        """Buffers what the socket cannot take yet. Await `drain` before a large message."""
        if self._writer.is_closing():
            raise ConnectionResetError("the link is closed")
        self._writer.write(_frame(message))

    async def drain(self) -> None:
        await self._writer.drain()

    def close(self) -> None:
        self._writer.transport.abort()


class EngineEnd:
    """One thread may receive, and any may send. Raises as `ServerEnd` does."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(True)
        self._connection = connection
        self._incoming = connection.makefile("rb")
        self._sending = threading.Lock()

    def receive(self) -> Any:
        (length,) = _LENGTH.unpack(self._read_exactly(_LENGTH.size))
        return pickle.loads(self._read_exactly(length))

    def send(self, message: FromEngine) -> None:
        frame = _frame(message)
        with self._sending:
            self._connection.sendall(frame)

    def _read_exactly(self, count: int) -> bytes:
        data = self._incoming.read(count)
        if len(data) < count:
            raise EOFError
        return data
