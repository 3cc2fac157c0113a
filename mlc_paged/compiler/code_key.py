"""Tells whether what was compiled earlier came from this code."""

import functools
from importlib import resources
from pathlib import Path

from mlc_paged.artifact import digest


@functools.cache
def code_key() -> str:
    """Changes with the code that makes artifacts."""
    roots = [
        Path(str(resources.files(name)))
        for name in ("tir_kernels", "relax_models", "mlc_paged.compiler")
    ]
    sources = [
        path
        for root in roots
        for path in sorted(root.rglob("*"))
        if path.suffix in (".py", ".cc", ".json")
    ]
    return digest(b"".join(path.read_bytes() for path in sources))
