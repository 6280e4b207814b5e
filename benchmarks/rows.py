"""Every row, with its peer, its target and its sizes. The second size is a multiple of nothing."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import kernelpy as kp
from benchmarks import (
    compile_time,
    cpu,
    decoding,
    first_result,
    gpu,
    gradients,
    growth,
    layers,
    machine,
    products,
    replay,
    scaling,
    spirv,
    streaming,
    tensors,
    thread_kernels,
    training,
)
from benchmarks.targets import AtMost, Faster, Reported
from benchmarks.thread_kernels.case import Workload
from benchmarks.timing import Times

M = 2**20
SCALING_CORES = 16

Cases = dict[str, Callable[[], Times]]


@dataclass(frozen=True)
class Row:
    name: str
    device: str
    peer: str
    target: Faster | AtMost | Reported
    cases: Cases
    cores_for_target: int = 1

    @property
    def groups(self) -> tuple[str, ...]:
        if self.name in thread_kernels.CASES:
            return "cpu", "threads"
        return ("cpu",) if self.device == "cpu" else ("gpu",)


def _lengths(measure: Callable[[int], Times], *lengths: int) -> Cases:
    return {f"{n:,}" if n % M else f"{n // M}M": partial(measure, n) for n in lengths}


def _shapes(measure: Callable[..., Times], *shapes: tuple[int, ...]) -> Cases:
    return {"x".join(map(str, shape)): partial(measure, *shape) for shape in shapes}


def _product_rows() -> list[Row]:
    """A product's size is M, K and N; that of attention is batch, heads, length and dim."""
    large, odd = [(4096, 4096, 4096)], [(1000, 777, 333), (1, 4096, 4096), (256, 256, 256)]
    on_cpu = _shapes(products.cpu_matmul, *((n, n, n) for n in (2048, 1024, 512)), *odd)
    in_bf16 = _shapes(products.cpu_matmul_bf16, *large, (2048, 2048, 2048), (1000, 777, 333), (32, 4096, 4096))
    attending = _shapes(products.cpu_attention, (1, 16, 1024, 64), (3, 7, 301, 128))
    rows = [
        Row("matmul", "cpu", "OpenBLAS", Faster(0.9), on_cpu),
        Row("matmul-bf16", "cpu", "PyTorch", Faster(0.9), in_bf16),
        Row("attention", "cpu", "PyTorch", Faster(1), attending),
    ]
    for device, dtype, peer, target, shapes in [
        ("cuda", kp.bf16, "cuBLAS", 0.9, large + odd),
        ("cuda", kp.bf16, "Triton", 1, large),
        ("cuda", kp.f16, "cuBLAS", 0.9, large),
        ("cuda", kp.f32, "cuBLAS", 0.8, large + odd),
        ("webgpu", kp.f32, "cuBLAS", 0.55, large + odd),
    ]:
        measure = partial(products.gpu_matmul, device, dtype, peer)
        rows.append(Row(f"{device}-matmul-{dtype}", device, peer, Faster(target), _shapes(measure, *shapes)))
    for peer, backend in [("PyTorch flash", "FLASH_ATTENTION"), ("cuDNN", "CUDNN_ATTENTION")]:
        cases = _shapes(partial(products.cuda_attention, backend), (4, 16, 4096, 64), (3, 7, 3001, 128))
        rows.append(Row("cuda-attention", "cuda", peer, Faster(1), cases))
    return rows


def _streaming_rows() -> list[Row]:
    on_cpu = {1: (16 * M, 16_000_057), 2: ((4096, 4096), (4001, 4099), (100_003, 77))}
    on_gpu = {1: (128 * M, 128_000_003), 2: ((32768, 4096), (32003, 4001))}
    pytorch, copy = ("PyTorch", streaming.pytorch), ("device copy", streaming.device_copy)
    rows = []
    for name, work, rank, (peer_name, peer), cuda_target in [
        ("sum", streaming.SUM, 1, pytorch, 1),
        ("cumsum", streaming.CUMSUM, 1, pytorch, 1),
        ("softmax", streaming.SOFTMAX, 2, copy, 0.92),
        ("layer-norm", streaming.LAYER_NORM, 2, copy, 0.92),
        ("transpose", streaming.TRANSPOSE, 2, copy, 0.8),
    ]:
        cases = _lengths if rank == 1 else _shapes
        rows.append(Row(name, "cpu", "PyTorch", Faster(1), cases(partial(streaming.on_cpu, work), *on_cpu[rank])))
        for device, target in (("cuda", cuda_target), ("webgpu", 0.8)):
            measure = partial(streaming.on_gpu, device, work, peer)
            rows.append(Row(f"{device}-{name}", device, peer_name, Faster(target), cases(measure, *on_gpu[rank])))
    measure = partial(streaming.on_gpu, "cuda", streaming.SOFTMAX, streaming.triton_softmax)
    return [*rows, Row("cuda-softmax", "cuda", "Triton", Faster(0.95), _shapes(measure, on_gpu[2][0]))]


def _tensor_rows() -> list[Row]:
    def chain(device: str, *lengths: int) -> Cases:
        return _lengths(partial(tensors.fused_chain, device), *lengths)

    def step(measure: Callable[[str, int], Times], device: str) -> Cases:
        return _lengths(partial(measure, device), 256)

    plain = training.plain_against_eager
    return [
        Row("chain", "cpu", "PyTorch", Faster(2.5), chain("cpu", 16 * M, 16_000_057)),
        Row("cuda-chain", "cuda", "torch.compile", Faster(0.95), chain("cuda", 128 * M, 128_000_003)),
        Row("webgpu-chain", "webgpu", "torch.compile", Reported(), chain("webgpu", 128 * M)),
        Row("eager-op", "cpu", "PyTorch", Faster(0.33), _lengths(partial(tensors.eager_op, "cpu"), 61)),
        Row("cuda-eager-op", "cuda", "PyTorch", Faster(0.6), _lengths(partial(tensors.eager_op, "cuda"), 61)),
        Row("mlp", "cpu", "PyTorch", Faster(1.2), step(plain, "cpu")),
        Row("cuda-mlp", "cuda", "PyTorch", Faster(4), step(plain, "cuda")),
        Row("cuda-mlp-frozen", "cuda", "a CUDA graph", Faster(1.6), step(training.frozen_against_graph, "cuda")),
        Row("webgpu-mlp", "webgpu", "PyTorch", Reported(), step(plain, "webgpu")),
        Row("webgpu-mlp-frozen", "webgpu", "PyTorch", Reported(), step(training.frozen_against_eager, "webgpu")),
        Row("cuda-mlp-memory", "cuda", "PyTorch", AtMost(1.25, "memory"), _lengths(training.peak_memory, 256, 8192)),
        Row("gpt2", "cpu", "transformers", Faster(1), _lengths(decoding.against_transformers, 32)),
    ]


def _layer_rows() -> list[Row]:
    rows = []
    for device in ("cuda", "webgpu"):
        for name, layer, target, size in [
            ("rms-norm", layers.rms_norm, 0.95, (16384, 4096)),
            ("cross-entropy", layers.cross_entropy, 0.95, (4096, 128256)),
            ("rope", layers.rope, 0.95, (16384, 32, 128)),
            ("vjp-rms-norm", layers.rms_norm_backward, 0.8, (16384, 4096)),
            ("vjp-swiglu", layers.swiglu_backward, 0.8, (8192, 14336)),
        ]:
            cases = _shapes(partial(layers.against_pytorch, device, layer), size)
            rows.append(
                Row(
                    f"{device}-{name}",
                    device,
                    "PyTorch's best",
                    Faster(target) if device == "cuda" else Reported(),
                    cases,
                )
            )
        cases = _shapes(partial(layers.histogram, device), (8192, 8192))
        rows.append(Row(f"{device}-histogram", device, "torch.bincount", Faster(1), cases))
    return rows


def _quantized_rows() -> list[Row]:
    def cases(measure: Callable[..., Times], *arguments: int) -> Cases:
        return {format: partial(measure, format, *arguments) for format in ("int8", "int4")}

    return [
        Row("gpt2-quantized", "cpu", "f32", Faster(1.8), cases(decoding.quantized_speed, 32)),
        Row("gpt2-memory", "cpu", "f32", AtMost(0.3, "memory"), cases(decoding.quantized_memory)),
        Row("gpt2-perplexity", "cpu", "f32", AtMost(1.02, "perplexity"), cases(decoding.quantized_perplexity)),
    ]


def _gradient_rows() -> list[Row]:
    rows, on_cpu = [], (16 * M, 16_000_057)
    for name in gradients.WORKS:
        rows.append(
            Row(f"vjp-{name}", "cpu", "Warp", Faster(3), _lengths(partial(gradients.against_warp, name), *on_cpu))
        )
        for device in ("cpu", "cuda", "webgpu"):
            lengths = on_cpu if device == "cpu" else (64 * M, 64_000_003)
            cases = _lengths(partial(gradients.against_forward, device, name), *lengths)
            rows.append(Row(f"{device}-vjp-{name}".removeprefix("cpu-"), device, "its forward", AtMost(4), cases))
    return rows


def _growth_rows() -> list[Row]:
    tenth = "a tenth of it"
    return [
        Row("growth", "cpu", tenth, AtMost(11), _lengths(growth.add_time, 200_000_033)),
        Row("chain-memory", "cpu", "its result", AtMost(1, "memory"), _lengths(growth.chain_memory, 16 * M)),
        Row("attention-memory", "cpu", tenth, AtMost(11, "memory"), _lengths(growth.attention_memory, 10_010)),
    ]


def _spirv_rows() -> list[Row]:
    cases = {
        "add": _lengths(spirv.add, 128 * M, 128_000_003),
        "softmax": _shapes(spirv.softmax, (32768, 4096), (32003, 4001)),
        "matmul": _shapes(spirv.matmul, (4096, 4096, 4096), (1000, 777, 333)),
        "compile": {f"{lines} lines": partial(spirv.compilation, lines) for lines in (10, 200)},
    }
    return [Row(f"vulkan-{name}", "vulkan", "our WGSL", Reported(), sizes) for name, sizes in cases.items()]


def _thread_rows(workloads: dict[str, Workload], target: Faster | Reported) -> list[Row]:
    return [Row(name, "cpu", _NUMBA, target, _shapes(w.against_numba, w.size)) for name, w in workloads.items()]


def suite_target() -> Faster:
    """For the geometric mean of `SUITE_ROWS`."""
    return Faster(2 if machine.cores() >= SCALING_CORES else 1.5)


_THREADS = min(machine.cores(), SCALING_CORES)
_NUMBA = "Numba parallel"

SUITE_ROWS = _thread_rows(thread_kernels.SUITE, Faster(0.85))
ROWS = [
    Row("mandelbrot", "cpu", _NUMBA, Faster(4), _shapes(cpu.mandelbrot, (1024, 1024), (1013, 1021))),
    Row("maths", "cpu", "Numba fastmath", Faster(4), _lengths(cpu.maths, 4 * M, 4_000_037)),
    Row("nbody", "cpu", _NUMBA, Faster(3), _lengths(cpu.nbody, 4096, 4001)),
    Row("nbody-fast", "cpu", "Numba fastmath", Faster(1), _lengths(cpu.fast_nbody, 4096, 4001)),
    Row("stencil", "cpu", _NUMBA, Faster(0.95), _shapes(cpu.stencil, (4096, 4096), (4001, 4099))),
    Row("saxpy", "cpu", _NUMBA, Faster(0.95), _lengths(cpu.saxpy, 32 * M, 32_000_011)),
    Row("sparse", "cpu", _NUMBA, Reported(), _shapes(cpu.sparse_product, (262_144, 16), (10_007, 301))),
    Row("tree-sum", "cpu", "Numba fastmath", Faster(0.25), _lengths(cpu.tree_sum, 16 * M, 16_000_057)),
    Row("launch", "cpu", _NUMBA, AtMost(2), _lengths(partial(cpu.launch, "saxpy"), 61)),
    Row("launch", "cpu", "Numba serial", AtMost(1), _lengths(partial(cpu.launch, "serial_saxpy"), 61)),
    Row("first-result", "cpu", _NUMBA, Faster(2.5), {"saxpy": partial(first_result.against_numba, parallel=True)}),
    Row(
        "first-result",
        "cpu",
        "Numba serial",
        Faster(2.5),
        {"saxpy": partial(first_result.against_numba, parallel=False)},
    ),
    Row(
        "scaling",
        "cpu",
        "1 thread",
        Faster(12),
        {f"{_THREADS} threads": partial(scaling.against_one_thread, 1024, _THREADS)},
        cores_for_target=SCALING_CORES,
    ),
    Row(
        "compile",
        "cpu",
        "200 lines",
        AtMost(12),
        {
            name: partial(compile_time.long_against_short, shape, 2000, 200)
            for name, shape in compile_time.SHAPES.items()
        },
    ),
    Row("cuda-add", "cuda", "torch.add", Faster(0.97), _lengths(gpu.cuda_add, 128 * M, 128_000_003)),
    Row("cuda-launch", "cuda", "Triton", Faster(2.5), _lengths(gpu.cuda_launch, 1021)),
    Row("webgpu-add", "webgpu", "device copy", Faster(0.9), _lengths(gpu.webgpu_add, 128 * M, 128_000_003)),
    Row("webgpu-launch", "webgpu", "wgpu-py submit", Faster(5), _lengths(gpu.webgpu_launch, 1021)),
    *(
        Row(name, device, "plain launches", Faster(target), _lengths(partial(replay.against_launches, device), 61))
        for name, device, target in [("replay", "cpu", 10), ("cuda-replay", "cuda", 2), ("webgpu-replay", "webgpu", 1)]
    ),
    *_streaming_rows(),
    *_product_rows(),
    *_layer_rows(),
    *_spirv_rows(),
    *_tensor_rows(),
    *_quantized_rows(),
    *_gradient_rows(),
    *_growth_rows(),
    *SUITE_ROWS,
    *_thread_rows(thread_kernels.LAYOUTS, Reported()),
]
