"""`python -m mlc_paged` is the `mlc-paged` command."""

from mlc_paged.cli import main

if __name__ == "__main__":
    main()
