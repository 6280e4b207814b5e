"""Gradients of kernels that update their arrays in place."""

import numpy as np
import pytest

import kernelpy as kp
from kernelpy.testing import check_parity
from tests.support.devices import only_on
from tests.support.gradients import blank, values

THREADS, COLUMNS = 4, 5
ORDER = np.int32([2, 0, 3, 1])


def kernel_of(*lines, **options):
    text = "".join(f"    {line}\n" for line in ("i, n = kp.global_id(), x.shape[1]", *lines))
    return kp.kernel_from_source(f"def step(x, v, w, order):\n{text}", **options)


def state():
    return {name: values(THREADS, COLUMNS, seed=seed) for seed, name in enumerate("xvw")}


def assert_gradients(kernel, device, names="xvw", written="xv"):
    """The gradient of each written array starts as that of its new values, and must end as that of its old ones."""
    arrays = state()
    seeds = {name: values(THREADS, COLUMNS, seed=ord(name)) for name in names if name in written}
    grads = {name: seeds[name].copy() if name in seeds else blank(THREADS, COLUMNS) for name in names}
    kp.vjp(kernel)[THREADS](**arrays, order=ORDER, grads=grads, device=device)
    np.testing.assert_equal(arrays, state())

    def loss(name, index, step):
        wide = {each: x.astype(np.float64) for each, x in arrays.items()}
        wide[name][index] += step
        kernel[THREADS](**wide, order=ORDER)
        return sum((wide[output] * seed).sum() for output, seed in seeds.items())

    for name, gradient in grads.items():
        expected = [(loss(name, at, 1e-6) - loss(name, at, -1e-6)) / 2e-6 for at in np.ndindex(gradient.shape)]
        np.testing.assert_allclose(gradient.ravel(), expected, 1e-4, 1e-5 * np.abs(expected).max(), err_msg=name)


def stages(kernel):
    grads = {name: blank(THREADS, COLUMNS) for name in "xvw"}
    text = kp.vjp(kernel).source("ir", *state().values(), ORDER, grid=THREADS, grads=grads)
    return text.count("step_vjp")


IN_ONE_LAUNCH = {
    "euler": kernel_of("v[i, 0] += 0.1 * kp.sin(x[i, 0] * v[i, 0]) * w[i, 0]", "x[i, 0] += 0.1 * v[i, 0]"),
    "each_once": kernel_of("for j in range(n):", "    x[i, j] = kp.sin(x[i, j]) * w[0, j]", "    v[i, j] *= w[i, j]"),
    "substeps": kernel_of(
        "while x[i, 0] < 3:",
        "    v[i, 0] += 0.1 * x[i, 0] * w[i, 0]",
        "    x[i, 0] += 0.2 * v[i, 0]",
        "    if v[i, 0] > 1.6:",
        "        v[i, 0] *= 0.5",
    ),
    "swaps": kernel_of(
        "a, b = order[i], i % 2",
        "x[i, a], x[i, b] = x[i, b] * w[i, 0], x[i, a] ** 2",
        "v[i, 0] *= x[i, 0] * x[i, 1] * x[i, a]",
    ),
    "walls": kernel_of(
        "x[i, 0] += w[i, 0]", "if w[i, 1] > 1:", "    x[i, 0] = 1", "    v[i, 0] = 0", "v[i, 0] += w[i, 2]"
    ),
    "linear_recurrence": kernel_of(
        "for j in range(1, n):", "    x[i, j] += 0.5 * x[i, j - 1] + w[i, j]", "v[i, 0] *= 2"
    ),
}
IN_STAGES = {
    "gauss_seidel": kernel_of(
        "for _ in range(n - 2):",
        "    for j in range(n - 2, 0, -1):",
        "        x[i, j] = kp.sin(x[i, j - 1] * x[i, j + 1]) + v[i, j] * x[i, j] * w[i, j]",
        "        v[i, j - 1] *= x[i, j]",
    ),
    "insertion_sort": kernel_of(
        "for j in range(1, n):",
        "    while j > 0 and x[i, j - 1] > x[i, j]:",
        "        x[i, j - 1], x[i, j] = x[i, j], x[i, j - 1]",
        "        v[i, j] *= x[i, j] * w[i, j]",
        "        j -= 1",
    ),
    "permutation": kernel_of("x[order[i], 0] *= w[i, 0]", "v[order[i], 0] = v[order[i], 0] * x[order[i], 0]"),
    "barriers": kernel_of(
        "kp.atomic_add(x, (0, i // 2), w[i, 0] * v[i, 0])",
        "kp.barrier()",
        "v[i, 0] *= x[0, i % 2]",
        "kp.barrier()",
        "x[0, i] = v[3 - i, 0] ** 2",
        workgroup=THREADS,
    ),
}


@only_on("reference", "cpu", "cuda")
@pytest.mark.parametrize("name", [*IN_ONE_LAUNCH, *IN_STAGES])
def test_the_gradient_becomes_that_of_the_old_values(device, name):
    assert_gradients((IN_ONE_LAUNCH | IN_STAGES)[name], device)


@pytest.mark.slow
@only_on("webgpu")
@pytest.mark.parametrize("name", ["insertion_sort", "permutation"])
def test_each_kind_of_stage_runs_as_a_shader(device, name):
    assert_gradients(IN_STAGES[name], device)


def test_a_temporary_is_used_only_where_it_is_needed():
    assert {name: stages(kernel) for name, kernel in IN_ONE_LAUNCH.items()} == dict.fromkeys(IN_ONE_LAUNCH, 1)
    assert all(stages(kernel) > 1 for kernel in IN_STAGES.values())


@pytest.mark.parametrize("kernel", [IN_ONE_LAUNCH["substeps"], IN_STAGES["gauss_seidel"]])
def test_a_gradient_passes_through_an_array_that_has_none(kernel):
    assert_gradients(kernel, "reference", names="xw")


@pytest.mark.parametrize(
    "line",
    [
        "x[i, 0] = x[i - 1, 0] * w[i, 0]",
        "x[i // 2, 0] *= w[i, 0]",
        "v[i, 0] = x[0, 0] ** 2; x[0, 0] += w[i, 0]",
        "order[i] = 0; x[i, 0] = w[order[i - 1], 0]",
    ],
)
@only_on("reference", "cuda")
def test_a_race_is_reported(device, line):
    grads = {name: blank(THREADS, COLUMNS) for name in "xvw"}
    with pytest.raises(kp.RaceError, match=r"one thread writes an element of (x|order) that another"):
        kp.vjp(kernel_of(line))[THREADS](**state(), order=ORDER, grads=grads, device=device)


def test_an_output_that_is_set_and_then_added_to_keeps_its_gradient():
    kernel = kernel_of(
        "if w[i, 0] > 1: x[i, 0] = 0",
        "else: x[i, 0] = 1",
        "x[i, 0] += w[i, 1]",
        "for j in range(n): v[i, j] = 0",
        "for j in range(n): v[i, j] += w[i, j]",
    )
    seed = np.broadcast_to(np.float32(1), (THREADS, COLUMNS))  # which cannot be written
    grads = {"x": seed, "v": seed, "w": blank(THREADS, COLUMNS)}
    kp.vjp(kernel)[THREADS](**state(), order=ORDER, grads=grads, device="reference")
    assert grads["w"].tolist() == [[1, 2, 1, 1, 1]] * THREADS


def test_a_gradient_that_is_replaced_cannot_be_shared():
    seed = blank(THREADS, COLUMNS)
    with pytest.raises(ValueError, match=r"is replaced, so it cannot also be grads\["):
        kp.vjp(IN_ONE_LAUNCH["euler"])[THREADS](**state(), order=ORDER, grads={"x": seed, "v": seed})


def test_an_array_that_is_both_an_input_and_the_output():
    x, v, _ = state().values()
    check_parity(
        kernel_of("for j in range(n): x[i, j] = w[i, j] ** 2 * v[i, j]"),
        THREADS,
        (x, v, x, ORDER),
        gradients=True,
        devices="cpu",
    )
    with pytest.raises(kp.CompileError, match="w and x are one array, and this may read what the kernel wrote"):
        kernel = kernel_of("for j in range(1, n): x[i, j] = w[i, j - 1] ** 2")
        kp.vjp(kernel)[THREADS](x, v, x, ORDER, grads={"x": blank(THREADS, COLUMNS)})


def test_only_a_tape_that_must_be_counted_cannot_be_captured():
    arrays = [*map(kp.asarray, state().values()), kp.asarray(ORDER)]
    seed = values(THREADS, COLUMNS)
    kp.vjp(IN_STAGES["gauss_seidel"])[THREADS](*arrays, grads={"x": (expected := kp.asarray(seed))})
    d_x = kp.asarray(seed)
    with kp.capture("cpu") as graph:
        kp.vjp(IN_STAGES["gauss_seidel"])[THREADS](*arrays, grads={"x": d_x})
    graph.replay()
    np.testing.assert_equal(d_x.numpy(), expected.numpy())
    with pytest.raises(kp.CaptureError, match="length depends on the data"), kp.capture("cpu"):
        kp.vjp(IN_STAGES["insertion_sort"])[THREADS](*arrays, grads={"x": d_x})


@pytest.mark.parametrize("dtype", [np.complex64, np.float16])
def test_rows_of_other_dtypes(dtype):
    kernel = kernel_of(
        "for j in range(1, n): x[i, j] *= x[i, j - 1]", "v[order[i]] = v[order[i]] * x[i] + v[order[i], 0]"
    )
    arrays = [(x + 0.5j if dtype is np.complex64 else x).astype(dtype) for x in state().values()]
    check_parity(kernel, THREADS, (*arrays, ORDER), gradients=True, devices="reference")


def test_an_array_with_many_axes_is_copied_whole():
    @kp.kernel
    def running_product(x):
        for j in range(1, x.shape[4]):
            x[1, kp.global_id(), 2, 1, j] *= x[1, kp.global_id(), 2, 1, j - 1]

    check_parity(running_product, 2, (values(2, 2, 3, 2, 4),), gradients=True, devices="cpu")
