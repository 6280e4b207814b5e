"""Runs Python in a new process with an empty cache of compiled kernels."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

_ROOT = Path(__file__).parent.parent
_TIMEOUT_SECONDS = 120
# pip gave the peers their bytecode. A checkout must be allowed to write its own.
_WITH_BYTECODE = {"PYTHONDONTWRITEBYTECODE": ""}


def run_python(*arguments: str, **environment: str) -> str:
    """What it printed. It runs in the repository, so kernelpy need not be installed."""
    with tempfile.TemporaryDirectory() as cache:
        finished = subprocess.run(
            [sys.executable, *arguments],
            cwd=_ROOT,
            env=os.environ | _WITH_BYTECODE | {"KERNELPY_CACHE_DIR": cache} | environment,
            capture_output=True,
            text=True,
            timeout=_TIMEOUT_SECONDS,
        )
    if finished.returncode:
        raise RuntimeError(f"a subprocess ended with status {finished.returncode}:\n{finished.stderr}")
    return finished.stdout
