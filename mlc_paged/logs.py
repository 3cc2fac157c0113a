"""Progress messages."""

import logging
import os


def show_progress() -> None:
    """Logs to stderr, unless the program has set up logging in its own way."""
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # "PyTorch was not found"
    log = logging.getLogger("mlc_paged")
    if not log.hasHandlers():
        log.addHandler(logging.StreamHandler())
        log.setLevel(log.level or logging.INFO)
