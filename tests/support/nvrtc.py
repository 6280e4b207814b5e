"""`--nvrtc=sm_80,sm_90a` also compiles, for CUDA, every kernel that runs on `reference`. It needs no GPU."""

import hashlib
import importlib

import pytest

import kernelpy as kp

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
    if not config.option.nvrtc:
        return
    launch, seen = kp.Kernel._launch_any, set()

    def compile_for_cuda(kernel, grid, *call):
        *given, device, workgroup = call
        if kernel._flattened(given)[0] is not kernel or kernel._place(device, given) != "reference":
            return
        _, arguments = kernel._read(grid, workgroup or kernel._workgroup, given, in_host_memory=False)
        specialisation = kernel._specialise(arguments.signature)
        if specialisation not in seen:
            _compile(specialisation.source("cuda"), kernel._options["fast_math"], config.option.nvrtc)
            seen.add(specialisation)

    def launch_and_compile(kernel, *call):
        try:
            launch(kernel, *call)
        except (IndexError, AssertionError):  # the kernel ran
            compile_for_cuda(kernel, *call)
            raise
        compile_for_cuda(kernel, *call)

    patch = pytest.MonkeyPatch()
    patch.setattr(kp.Kernel, "_launch_any", launch_and_compile)
    config.add_cleanup(patch.undo)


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
