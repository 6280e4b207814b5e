"""`--nvrtc=sm_80,sm_90a` also compiles, for CUDA, every kernel that runs on `reference`. It needs no GPU."""

import hashlib
import importlib

import pytest

from tests.support.launches import on_each_specialisation

_compiled = set()  # hashes of source texts


def pytest_addoption(parser):
    parser.getgroup("kernelpy").addoption(
        "--nvrtc",
        type=lambda text: text.split(","),
        default=[],
        metavar="ARCHITECTURES",
        help="compile the CUDA of every kernel launched on reference for these architectures",
    )


def pytest_configure(config):
    def compile_for_cuda(kernel, specialisation):
        _compile(specialisation.source("cuda"), kernel._options["fast_math"], config.option.nvrtc)

    if config.option.nvrtc:
        on_each_specialisation(config, compile_for_cuda)


def _compile(source, fast_math, architectures):
    digest = hashlib.sha256(source.encode()).hexdigest()
    if digest in _compiled:
        return
    emitter = importlib.import_module("kernelpy.backends.cuda.emitter")
    for architecture in architectures:
        flags = f"--gpu-architecture={architecture}", *emitter.options(fast_math)
        while (log := complaint(source, flags)) is not None:
            if not (flags := emitter.options_after_failure(flags, log)):
                pytest.fail(f"NVRTC refuses this for {architecture}:\n{source}\n{log}", pytrace=False)
    _compiled.add(digest)


def complaint(source, flags):
    nvrtc = importlib.import_module("cuda.bindings.nvrtc")
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), [flag.encode() for flag in flags])
    log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
    nvrtc.nvrtcGetProgramLog(program, log)
    nvrtc.nvrtcDestroyProgram(program)
    return None if status == nvrtc.nvrtcResult.NVRTC_SUCCESS else log[:-1].decode()


def pytest_sessionfinish(session):
    if hasattr(session.config, "workeroutput"):
        session.config.workeroutput["nvrtc"] = list(_compiled)


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    _compiled.update(getattr(node, "workeroutput", {}).get("nvrtc", ()))


def pytest_terminal_summary(terminalreporter, config):
    if config.option.nvrtc:
        terminalreporter.section("NVRTC")
        terminalreporter.line(f"compiled {len(_compiled)} kernels for {', '.join(config.option.nvrtc)}")
