import os
import shlex
import subprocess

from tests.commands import ROOT, succeeds


def compile_program(source, folder):
    """As docs/native.md says, but with no optimization, which halves the time."""
    flags = shlex.split(succeeds("-m", "mlc_paged", "cxxflags").stdout)
    command = [os.environ.get("CXX", "c++"), "-std=c++17", "-D_GLIBCXX_ASSERTIONS"]
    program = folder / "program"
    subprocess.run([*command, ROOT / source, *flags, "-o", program], check=True)
    return program


def run_program(*command, stdin=b""):
    """With an empty environment. Gives the status, stdout and stderr."""
    result = subprocess.run(
        list(map(str, command)), input=stdin, capture_output=True, env={}, timeout=120, check=False
    )
    return result.returncode, result.stdout.decode(), result.stderr.decode()
