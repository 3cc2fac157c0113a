"""Generates text for a batch of prompts. With no flags, builds the default model and runs a few."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # to run from a checkout as it is

from mlc_paged.runner.command import main

if __name__ == "__main__":
    main()
