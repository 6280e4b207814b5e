"""Every row, with its peer, its target and its sizes. The second size is a multiple of nothing."""

from collections.abc import Callable
from functools import partial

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
    replay,
    scaling,
    spirv,
    streaming,
    tensors,
    training,
)
from benchmarks.complex_rows import complex_rows
from benchmarks.cuda_tile_gradients import cuda_tile_gradient_rows
from benchmarks.fourier import fourier_rows
from benchmarks.linalg import linalg_rows
from benchmarks.models import model_rows
from benchmarks.nn_rows import nn_rows
from benchmarks.product_rows import product_rows
from benchmarks.row import Cases, M, Row, by_length, by_shape
from benchmarks.small_matrices import small_matrix_rows
from benchmarks.sorting import sorting_rows
from benchmarks.suites import NUMBA, SCALING_CORES, SUITES
from benchmarks.targets import AtMost, Faster, Reported
from benchmarks.tile_gradients import tile_gradient_rows
from benchmarks.timing import Times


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
        cases = by_length if rank == 1 else by_shape
        rows.append(Row(name, "cpu", "PyTorch", Faster(1), cases(partial(streaming.on_cpu, work), *on_cpu[rank])))
        for device, target in (("cuda", cuda_target), ("webgpu", 0.8)):
            measure = partial(streaming.on_gpu, device, work, peer)
            rows.append(Row(f"{device}-{name}", device, peer_name, Faster(target), cases(measure, *on_gpu[rank])))
    measure = partial(streaming.on_gpu, "cuda", streaming.SOFTMAX, streaming.triton_softmax)
    return [*rows, Row("cuda-softmax", "cuda", "Triton", Faster(0.95), by_shape(measure, on_gpu[2][0]))]


def _tensor_rows() -> list[Row]:
    def chain(device: str, *lengths: int) -> Cases:
        return by_length(partial(tensors.fused_chain, device), *lengths)

    def step(measure: Callable[[str, int], Times], device: str) -> Cases:
        return by_length(partial(measure, device), 256)

    plain = training.plain_against_eager
    return [
        Row("chain", "cpu", "PyTorch", Faster(2.5), chain("cpu", 16 * M, 16_000_057)),
        Row("cuda-chain", "cuda", "torch.compile", Faster(0.95), chain("cuda", 128 * M, 128_000_003)),
        Row("webgpu-chain", "webgpu", "torch.compile", Reported(), chain("webgpu", 128 * M)),
        Row("eager-op", "cpu", "PyTorch", Faster(0.33), by_length(partial(tensors.eager_op, "cpu"), 61)),
        Row("cuda-eager-op", "cuda", "PyTorch", Faster(0.6), by_length(partial(tensors.eager_op, "cuda"), 61)),
        Row("mlp", "cpu", "PyTorch", Faster(1.2), step(plain, "cpu")),
        Row("cuda-mlp", "cuda", "PyTorch", Faster(4), step(plain, "cuda")),
        Row("cuda-mlp-frozen", "cuda", "a CUDA graph", Faster(1.6), step(training.frozen_against_graph, "cuda")),
        Row("webgpu-mlp", "webgpu", "PyTorch", Reported(), step(plain, "webgpu")),
        Row("webgpu-mlp-frozen", "webgpu", "PyTorch", Reported(), step(training.frozen_against_eager, "webgpu")),
        Row("cuda-mlp-memory", "cuda", "PyTorch", AtMost(1.25, "memory"), by_length(training.peak_memory, 256, 8192)),
        Row("gpt2", "cpu", "transformers", Faster(1), by_length(decoding.against_transformers, 32)),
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
            cases = by_shape(partial(layers.against_pytorch, device, layer), size)
            rows.append(
                Row(
                    f"{device}-{name}",
                    device,
                    "PyTorch's best",
                    Faster(target) if device == "cuda" else Reported(),
                    cases,
                )
            )
        cases = by_shape(partial(layers.histogram, device), (8192, 8192))
        rows.append(Row(f"{device}-histogram", device, "torch.bincount", Faster(1), cases))
    return rows


def _quantized_rows() -> list[Row]:
    def cases(measure: Callable[..., Times], *arguments: int) -> Cases:
        return {format: partial(measure, format, *arguments) for format in ("int8", "int4")}

    def on_cuda(*names: str) -> Cases:
        return {name: partial(decoding.int4_on_cuda, name, 128) for name in names}

    return [
        Row("cuda-gpt2-int4", "cuda", "f32", Faster(1.5), on_cuda("distilgpt2", "gpt2")),
        Row("cuda-llama-int4", "cuda", "f32", Reported(), on_cuda("smollm2")),
        Row("gpt2-quantized", "cpu", "f32", Faster(1.8), cases(decoding.quantized_speed, 32)),
        Row("gpt2-memory", "cpu", "f32", AtMost(0.3, "memory"), cases(decoding.quantized_memory)),
        Row("gpt2-perplexity", "cpu", "f32", AtMost(1.02, "perplexity"), cases(decoding.quantized_perplexity)),
    ]


def _gradient_rows() -> list[Row]:
    rows, on_cpu = [], (16 * M, 16_000_057)
    for name in gradients.WORKS:
        rows.append(
            Row(f"vjp-{name}", "cpu", "Warp", Faster(3), by_length(partial(gradients.against_warp, name), *on_cpu))
        )
        for device in ("cpu", "cuda", "webgpu"):
            lengths = on_cpu if device == "cpu" else (64 * M, 64_000_003)
            cases = by_length(partial(gradients.against_forward, device, name), *lengths)
            rows.append(Row(f"{device}-vjp-{name}".removeprefix("cpu-"), device, "its forward", AtMost(4), cases))
    return rows


def _growth_rows() -> list[Row]:
    tenth = "a tenth of it"
    return [
        Row("growth", "cpu", tenth, AtMost(11), by_length(growth.add_time, 200_000_033)),
        Row("chain-memory", "cpu", "its result", AtMost(1, "memory"), by_length(growth.chain_memory, 16 * M)),
        Row("attention-memory", "cpu", tenth, AtMost(11, "memory"), by_length(growth.attention_memory, 10_010)),
    ]


def _spirv_rows() -> list[Row]:
    cases = {
        "add": by_length(spirv.add, 128 * M, 128_000_003),
        "softmax": by_shape(spirv.softmax, (32768, 4096), (32003, 4001)),
        "matmul": by_shape(spirv.matmul, (4096, 4096, 4096), (1000, 777, 333)),
        "compile": {f"{lines} lines": partial(spirv.compilation, lines) for lines in (10, 200)},
    }
    return [Row(f"vulkan-{name}", "vulkan", "our WGSL", Reported(), sizes) for name, sizes in cases.items()]


_THREADS = min(machine.cores(), SCALING_CORES)

ROWS = [
    Row("mandelbrot", "cpu", NUMBA, Faster(4), by_shape(cpu.mandelbrot, (1024, 1024), (1013, 1021))),
    Row("maths", "cpu", "Numba fastmath", Faster(4), by_length(cpu.maths, 4 * M, 4_000_037)),
    Row("nbody", "cpu", NUMBA, Faster(3), by_length(cpu.nbody, 4096, 4001)),
    Row("nbody-fast", "cpu", "Numba fastmath", Faster(1), by_length(cpu.fast_nbody, 4096, 4001)),
    Row("stencil", "cpu", NUMBA, Faster(0.95), by_shape(cpu.stencil, (4096, 4096), (4001, 4099))),
    Row("saxpy", "cpu", NUMBA, Faster(0.95), by_length(cpu.saxpy, 32 * M, 32_000_011)),
    Row("sparse", "cpu", NUMBA, Reported(), by_shape(cpu.sparse_product, (262_144, 16), (10_007, 301))),
    Row("tree-sum", "cpu", "Numba fastmath", Faster(0.25), by_length(cpu.tree_sum, 16 * M, 16_000_057)),
    Row("launch", "cpu", NUMBA, AtMost(2), by_length(partial(cpu.launch, "saxpy"), 61)),
    Row("launch", "cpu", "Numba serial", AtMost(1), by_length(partial(cpu.launch, "serial_saxpy"), 61)),
    Row("first-result", "cpu", NUMBA, Faster(2.5), {"saxpy": partial(first_result.against_numba, parallel=True)}),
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
    Row("cuda-add", "cuda", "torch.add", Faster(0.97), by_length(gpu.cuda_add, 128 * M, 128_000_003)),
    Row("cuda-launch", "cuda", "Triton", Faster(2.5), by_length(gpu.cuda_launch, 1021)),
    Row("webgpu-add", "webgpu", "device copy", Faster(0.9), by_length(gpu.webgpu_add, 128 * M, 128_000_003)),
    Row("webgpu-launch", "webgpu", "wgpu-py submit", Faster(5), by_length(gpu.webgpu_launch, 1021)),
    *(
        Row(name, device, "plain launches", Faster(target), by_length(partial(replay.against_launches, device), 61))
        for name, device, target in [("replay", "cpu", 10), ("cuda-replay", "cuda", 2), ("webgpu-replay", "webgpu", 1)]
    ),
    *_streaming_rows(),
    *sorting_rows(),
    *fourier_rows(),
    *small_matrix_rows(),
    *complex_rows(),
    *product_rows(),
    *linalg_rows(),
    *tile_gradient_rows(),
    *cuda_tile_gradient_rows(),
    *_layer_rows(),
    *_spirv_rows(),
    *_tensor_rows(),
    *nn_rows(),
    *model_rows(),
    *_quantized_rows(),
    *_gradient_rows(),
    *_growth_rows(),
    *(row for suite in SUITES for row in suite.rows + suite.other_rows),
]
