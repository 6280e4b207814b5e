"""Installs the project in each way that a user might, into a clean environment outside the checkout, and uses it.

The wheels are built from the working tree, and the git URL names its last commit.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

from tests.release.pages import README, ROOT, python_blocks

PROGRAM = Path(__file__).with_name("user_program.py")
INSTALLED = ("kernelpy", "tensor", "pytest_kernelpy.py")


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "MYPYPATH")}
    environment["KERNELPY_CACHE_MB"] = "0"
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")
    return done.stdout.splitlines()


def working_files(*folders):
    names = run("git", "ls-files", "--cached", "--others", "--exclude-standard", *folders, cwd=ROOT)
    return [name for name in names if (ROOT / name).exists()]


def built(folder, *options):
    """Builds from a copy, since setuptools would also pack what an earlier build has left in the checkout."""
    for name in working_files():
        (folder / "source" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / "source" / name)
    run(sys.executable, "-m", "build", *options, "--outdir", "dist", "source", cwd=folder)
    shutil.rmtree(folder / "source")
    (wheel,) = (folder / "dist").glob("*.whl")
    return wheel, working_files(*INSTALLED)


def committed(folder):
    (commit,) = run("git", "rev-parse", "HEAD", cwd=ROOT)
    return f"git+{ROOT.as_uri()}@{commit}", run("git", "ls-tree", "-r", "--name-only", commit, *INSTALLED, cwd=ROOT)


# Each gives something to install, and the files that it must bring.
ROUTES = {"wheel": lambda folder: built(folder, "--wheel"), "sdist": built, "git": committed}


def check(route, folder):
    requirement, files = ROUTES[route](folder)
    venv.create(folder / "venv", symlinks=os.name != "nt")
    python = folder / "venv" / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", requirement, cwd=folder)

    (packages,) = run(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))", cwd=folder)
    markers = ["kernelpy/py.typed", "tensor/py.typed"]
    if missing := [name for name in {*files, *markers} if not Path(packages, name).exists()]:
        sys.exit(f"{route}: these were not installed: {', '.join(sorted(missing))}")

    (folder / "readme.py").write_text("".join(python_blocks(README).values()), "utf-8")
    run(python, "readme.py", cwd=folder)
    shutil.copy(PROGRAM, folder)
    run(python, "-m", "kernelpy", cwd=folder)
    for line in run(python, PROGRAM.name, "cpu", "webgpu", cwd=folder):
        print(f"{route}: {line}", flush=True)
    (verdict,) = run(sys.executable, "-m", "mypy", "--strict", "--python-executable", python, PROGRAM.name, cwd=folder)
    print(f"{route}: {len(files)} files; mypy: {verdict}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--route", choices=ROUTES, action="append", help="by default, all")
    for route in parser.parse_args().route or ROUTES:
        with tempfile.TemporaryDirectory(prefix="kernelpy-install-") as name:
            check(route, Path(name))
