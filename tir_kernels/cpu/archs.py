"""Reads the name of a CPU architecture: a level, and then extensions, as in `x86-64-v4+vnni`."""


def level_of(arch: str) -> str:
    return arch.split("+")[0]


def extensions_of(arch: str) -> list[str]:
    return arch.split("+")[1:]
