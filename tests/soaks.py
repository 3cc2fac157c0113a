"""Runs the soak script on the tiny model."""

import json

from tests.checkpoints import TINY
from tests.commands import on_own_core, succeeds


def soak(folder, **flags):
    """Gives the answers by kind of client, and the totals."""
    output = folder / "soak.json"
    flags |= {"model": TINY.folder, "draft": "ngram", "num_blocks": 128, "output": output}
    succeeds(
        "scripts/soak.py",
        *(f"--{name}={value}" for name, value in flags.items()),
        env=on_own_core(),
    )
    return json.loads(output.read_text())["rows"]
