import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def on_own_core(env=None):
    """An environment for a server that runs beside other workers of pytest-xdist.

    A tiny model's threads would spend most of each step on waiting for a core.
    """
    threads = {"TVM_NUM_THREADS": "1"} if "PYTEST_XDIST_WORKER" in os.environ else {}
    return threads | dict(env or os.environ)


def run(*args, env=None, cwd=ROOT, python=sys.executable, timeout_s=300):
    return subprocess.run(
        [python, *map(str, args)],
        capture_output=True,
        text=True,
        env=env,
        cwd=cwd,
        timeout=timeout_s,
        check=False,
    )


def succeeds(*args, **options):
    result = run(*args, **options)
    assert result.returncode == 0, result.stderr
    return result
