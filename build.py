"""Compiles a checkpoint into an artifact. The same as `mlc-paged build`."""

import sys

from mlc_paged.cli import main

if __name__ == "__main__":
    main(["build", *sys.argv[1:]])
