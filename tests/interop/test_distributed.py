"""`tensor.distributed`, on two real ranks."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.devices import only_on
from tests.support.running import search_path

MPIEXEC = shutil.which("mpiexec", path=os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]))
pytestmark = pytest.mark.skipif(not (MPIEXEC and importlib.util.find_spec("mpi4py")), reason="needs mpi4py and mpiexec")

# Open MPI refuses root and a machine with one core, unless it is told.
OPEN_MPI = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}


def run(device, *scenarios):
    command = [MPIEXEC, "-n", "2", sys.executable, str(Path(__file__).with_name("ranks.py")), str(device), *scenarios]
    paths = search_path(Path(__file__).parents[2])
    environment = {**os.environ, **OPEN_MPI, "PYTHONPATH": paths, "MPIEXEC_TIMEOUT": "200"}
    return subprocess.run(
        command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=240
    )


def succeed(device, *scenarios):
    result = run(device, *scenarios)
    assert result.returncode == 0, result.stderr
    assert all(f"rank {rank} finished {scenarios[-1]}" in result.stdout for rank in range(2))


@only_on("cpu", "cuda")
@pytest.mark.slow
def test_two_ranks_match_one_process_and_their_disagreements_are_errors(device):
    succeed(device, "training", "exchanging", "keeping_in_step", "disagreeing")


@only_on("webgpu")
@pytest.mark.slow
def test_tensors_are_staged_through_the_host(device):
    succeed(device, "exchanging")


@only_on("cpu")
def test_a_rank_that_raises_ends_the_job_with_its_error(device):
    result = run(device, "raising")
    assert result.returncode != 0
    assert "rank 1 failed" in result.stderr and "FileNotFoundError: no such shard" in result.stderr
