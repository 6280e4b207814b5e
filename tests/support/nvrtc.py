"""`--nvrtc=sm_80,sm_90a` also compiles, for CUDA, every kernel that runs on `reference`. It needs no GPU.

It fails a kernel that NVRTC refuses, whose PTX could read stale data, or whose tiles need more shared memory than that
architecture has.
"""

import hashlib
import importlib
import re
from collections import defaultdict

import pytest

from kernelpy.backends.cuda import emitter
from kernelpy.backends.cuda.architectures import Architecture
from kernelpy.ir import ops
from tests.support.compiling import count
from tests.support.launches import on_each_specialisation

_compiled = set()  # hashes of architectures with source texts
# The most that a workgroup can have, by compute capability, from the CUDA programming guide.
SHARED_KIB = {75: 64, 80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 103: 227, 110: 227, 120: 99, 121: 99}


def pytest_addoption(parser):
    parser.getgroup("kernelpy").addoption(
        "--nvrtc",
        type=lambda text: text.split(","),
        default=[],
        metavar="ARCHITECTURES",
        help="compile the CUDA of every kernel launched on reference for these architectures",
    )
    parser.getgroup("kernelpy").addoption(
        "--sample",
        type=int,
        default=1,
        metavar="N",
        help="apply --nvrtc and --tint to one in N tests of tensors, the release and the testing tools",
    )


def pytest_configure(config):
    def compile_for_cuda(kernel, specialisation):
        translation, source = specialisation.translation, None
        has_products = count(translation.optimised, ops.TILE_DOT)  # no other text depends on the architecture
        for architecture in sorted(config.option.nvrtc, key=_capability):
            if source is None or has_products:
                source = source_for(translation, architecture)
            _compile(source, kernel._options["fast_math"], architecture)

    if config.option.nvrtc:
        on_each_specialisation(config, compile_for_cuda)


def _capability(architecture):
    return int(re.sub(r"\D", "", architecture))


def _branches_taken(source, architecture):
    """Where these agree, a newer architecture compiles the same text, so the oldest one's verdict serves."""
    newer = [10 * _capability(architecture) >= int(least) for least in re.findall(r"__CUDA_ARCH__ >= (\d+)", source)]
    return newer


def source_for(translation, architecture):
    """What a GPU of this architecture would be given."""
    capability = _capability(architecture)
    room = SHARED_KIB[capability] << 10
    source = emitter.emit(translation, Architecture(architecture, room))
    if source.pipeline and source.dynamic_shared_bytes > room:
        pytest.fail(f"{architecture} has {room} bytes of shared memory, too few for:\n{source.printed.text}")
    return source.printed.text


def _compile(source, fast_math, architecture):
    digest = hashlib.sha256(f"{_branches_taken(source, architecture)} {source}".encode()).hexdigest()
    if digest in _compiled:
        return
    flags = f"--gpu-architecture={architecture}", *emitter.options(fast_math)
    ptx, log = run_nvrtc(source, flags)
    while ptx is None:
        if not (retry := emitter.after_failure(source, log)):
            pytest.fail(f"NVRTC refuses this for {architecture}:\n{source}\n{log}", pytrace=False)
        source = retry
        ptx, log = run_nvrtc(source, flags)
    if stale := read_non_coherently(source, ptx) & written(source):
        pytest.fail(f"NVRTC reads {stale} with ld.global.nc, though this writes it:\n{source}", pytrace=False)
    if loses_a_negative_zero(ptx):
        pytest.fail(f"ptxas would turn a -0.0 in this into +0.0:\n{source}", pytrace=False)
    _compiled.add(digest)


def loses_a_negative_zero(ptx):
    one, zero = "0f[3B]F800000", "0f80000000"
    return bool(re.search(rf"selp\.f32\s+\S+ ({one}, {zero}|{zero}, {one})", ptx))


def complaint(source, flags):
    ptx, log = run_nvrtc(source, flags)
    return log if ptx is None else None


def run_nvrtc(source, flags):
    """The PTX, or None if it does not compile; and the log."""
    nvrtc = importlib.import_module("cuda.bindings.nvrtc")
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), [flag.encode() for flag in flags])
    log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
    nvrtc.nvrtcGetProgramLog(program, log)
    ptx = None
    if status == nvrtc.nvrtcResult.NVRTC_SUCCESS:
        ptx = bytearray(nvrtc.nvrtcGetPTXSize(program)[1])
        nvrtc.nvrtcGetPTX(program, ptx)
    nvrtc.nvrtcDestroyProgram(program)
    return ptx and ptx[:-1].decode(), log[:-1].decode()


def _parameters(source):
    """Those of a generated kernel, which has one on each line."""
    return re.findall(r"^    (.*?) (\w+),?$", source.rpartition("__global__")[2].partition("\n) {")[0], re.MULTILINE)


def written(source):
    return {name for type, name in _parameters(source) if "*" in type and not type.startswith("const")}


def read_non_coherently(source, ptx):
    """The parameters from which the address of some `ld.global.nc` is computed."""
    kernel, inputs, pending = ptx.partition(".entry")[2].partition(".func")[0], defaultdict(set), []
    for op, operands in re.findall(r"^\s*(?:@\S+\s+)?([a-z][\w.]*)\s+(.*);", kernel, re.MULTILINE):
        names = re.findall(r"%rd\d+|(?<=_param_)\d+", operands)  # 64-bit registers, and numbers of parameters
        if op.startswith("ld.global.nc"):
            pending.append(names[-1])
        elif operands.startswith("%rd") and (op.startswith("ld.param") or "[" not in operands):
            inputs[names[0]].update(names[1:])
    reached = set()
    while pending:
        reached.add(name := pending.pop())
        pending += inputs[name] - reached
    return {name for number, (_, name) in enumerate(_parameters(source)) if str(number) in reached}


def pytest_sessionfinish(session):
    if hasattr(session.config, "workeroutput"):
        session.config.workeroutput["nvrtc"] = list(_compiled)


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    _compiled.update(getattr(node, "workeroutput", {}).get("nvrtc", ()))


def pytest_terminal_summary(terminalreporter, config):
    if config.option.nvrtc:
        terminalreporter.section("NVRTC")
        terminalreporter.line(f"compiled {len(_compiled)} kernels in all, for {', '.join(config.option.nvrtc)}")
