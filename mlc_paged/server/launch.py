"""Starts the engine's process. It imports little, so that the server can do this first."""

import contextlib
import socket
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass

from mlc_paged import processes


@dataclass(frozen=True)
class Launch:
    """A process that imports the engine, and then waits for `link.Start`."""

    process: subprocess.Popen[bytes]
    connection: socket.socket  # the server's end of the link


def launch() -> Launch:
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(
            processes.python_command("mlc_paged.server.worker", str(theirs.fileno())),
            stdin=subprocess.DEVNULL,
            env=processes.python_environment(),
            pass_fds=[theirs.fileno()],
            # The kernel ends a dead engine's suspended children only if a process of another
            # session adopts them. In a container, this process may be the one.
            start_new_session=True,
        )
    return Launch(process, ours)


@contextlib.contextmanager
def launched_early() -> Iterator[Launch]:
    """For a supervisor to take over. If the server fails before that, the process ends here."""
    early = launch()
    try:
        yield early
    finally:
        early.connection.close()
        early.process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # a driver can hold on to it
            early.process.wait(1)
