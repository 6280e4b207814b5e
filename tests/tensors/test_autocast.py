import gc
import threading

import numpy as np
import pytest

import kernelpy as kp
import tensor as T
from tensor import nn
from tests.support.devices import only_on
from tests.support.pytorch import F, torch
from tests.support.steps import assert_like_eager, is_replayed, training
from tests.support.tensors import assert_close, normal


def same_name(name, space=T, other=None):
    return lambda x, y: getattr(space, name)(x), lambda x, y: getattr(torch, other or name)(x)


def in_nn(op):
    return lambda x, y: op(nn, x, y), lambda x, y: op(F, x, y)


def image(x):
    return x.reshape(1, 1, 4, 4)


def labels_like(x):
    return T.zeros(4, dtype=T.int32, device=x.device) if isinstance(x, T.Tensor) else x.new_zeros(4, dtype=torch.long)


# Ours and PyTorch's, of two square matrices.
OPS = {
    "matmul": (lambda x, y: x @ y,) * 2,
    "linear": (lambda x, y: nn.linear(x, y, bias=y[0]), lambda x, y: F.linear(x, y, y.mean(0))),
    "einsum": (lambda x, y: T.einsum("ij,jk", x, y), lambda x, y: torch.einsum("ij,jk", x, y)),
    "vecdot": (T.vecdot, lambda x, y: torch.linalg.vecdot(x, y)),
    "tensordot": (T.tensordot, lambda x, y: torch.tensordot(x, y)),
    "attention": (lambda x, y: nn.attention(x, y, y), lambda x, y: F.scaled_dot_product_attention(x, y, y)),
    "add": (lambda x, y: x + y,) * 2,
    "one over": (lambda x, y: 1 / x,) * 2,
    "cumulative_sum": (lambda x, y: T.cumulative_sum(x, axis=0), lambda x, y: x.cumsum(0)),
    "cumulative_prod": (lambda x, y: T.cumulative_prod(x, axis=0), lambda x, y: x.cumprod(0)),
    "softmax": (lambda x, y: nn.softmax(x), lambda x, y: x.softmax(-1)),
    "log_softmax": (lambda x, y: nn.log_softmax(x), lambda x, y: x.log_softmax(-1)),
    "softplus": (lambda x, y: nn.softplus(x), lambda x, y: F.softplus(x)),
    "gelu": (lambda x, y: nn.gelu(x), lambda x, y: F.gelu(x)),
    "layer_norm": (lambda x, y: nn.layer_norm(x), lambda x, y: F.layer_norm(x, (4,))),
    "rms_norm": (lambda x, y: nn.rms_norm(x), lambda x, y: F.rms_norm(x, (4,))),
    "group_norm": in_nn(lambda m, x, y: m.group_norm(x, 2)),
    "batch_norm": in_nn(lambda m, x, y: m.batch_norm(x, None, None, training=True)),
    "normalize": in_nn(lambda m, x, y: m.normalize(x)),
    "logsumexp": (lambda x, y: T.logsumexp(x, 0), lambda x, y: x.logsumexp(0)),
    **{name: in_nn(lambda m, x, y, f=name: getattr(m, f)(x, labels_like(x))) for name in ("cross_entropy", "nll_loss")},
    **{
        name: in_nn(lambda m, x, y, f=name: getattr(m, f)(image(x), image(y)))
        for name in ("conv2d", "conv_transpose2d")
    },
    **{
        name: in_nn(lambda m, x, y, f=name: getattr(m, f)(image(x), 2))
        for name in "interpolate max_pool2d avg_pool2d adaptive_avg_pool2d".split()
    },
    **{
        name: in_nn(lambda m, x, y, f=name: getattr(m, f)(x, y))
        for name in "mse_loss l1_loss huber_loss binary_cross_entropy_with_logits cosine_similarity".split()
    },
    **{name: same_name(name) for name in "mean var std max sqrt tanh sin erf sum prod square reciprocal".split()},
    **{name: same_name(name) for name in "rsqrt exp expm1 log log1p log2 log10 tan asin acos sinh cosh".split()},
    "pow": (lambda x, y: x**y,) * 2,
}


def dtype_on_cuda(op, low, dtypes):
    """PyTorch has other rules for the CPU. It applies those of CUDA to fake tensors, with no GPU."""
    torch.set_autocast_dtype("cuda", getattr(torch, low))
    with torch._subclasses.FakeTensorMode():
        operands = [torch.empty(4, 4, dtype=getattr(torch, dtype), device="cuda") for dtype in dtypes]
        torch.set_autocast_enabled("cuda", True)
        try:
            return str(op(*operands).dtype).removeprefix("torch.")
        finally:
            torch.set_autocast_enabled("cuda", False)


@pytest.mark.parametrize("name", OPS)
def test_an_op_gives_the_dtype_that_it_does_in_pytorch_on_cuda(name):
    if name == "rms_norm" and torch.torch_version.TorchVersion(torch.__version__) < "2.13":
        pytest.skip("PyTorch 2.11 has no rule for it, and 2.13 has")
    ours, theirs = OPS[name]
    for dtypes in (("float32",) * 2, ("bfloat16",) * 2, ("bfloat16", "float32"), ("float64",) * 2):
        x, y = (T.asarray(np.ones((4, 4)), dtype=getattr(T, dtype), device="reference") for dtype in dtypes)
        with T.autocast(T.bfloat16):
            assert ours(x, y).dtype is getattr(T, dtype_on_cuda(theirs, "bfloat16", dtypes)), dtypes


def test_blocks_nest_decorate_and_belong_to_one_thread():
    x, seen = T.ones((2, 2)), []

    @T.autocast(T.float16)
    def product():
        return x @ x

    with T.autocast():
        assert (x @ x).dtype is T.get_autocast_dtype() is T.bfloat16
        assert product().dtype is T.float16
        with pytest.raises(ValueError, match="shapes"), T.autocast(T.float32, enabled=False):
            seen.append((x @ x).dtype)
            x @ T.ones(3)
        (thread := threading.Thread(target=lambda: seen.append((x @ x).dtype))).start()
        thread.join()
        assert (x @ x).dtype is T.bfloat16
        assert (x.astype(T.int32) @ x.astype(T.int32)).dtype is T.int32
    assert seen == [T.float32] * 2
    assert T.get_autocast_dtype() is None


def test_attention_gives_its_weights_in_f32():
    x = T.ones((3, 4), device="reference")
    with T.autocast():
        assert [each.dtype for each in nn.MultiheadAttention(4, 2, device=x.device)(x, x, x)] == [T.bfloat16, T.float32]


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="takes a dtype such as"):
        T.autocast("cuda")
    with pytest.raises(ValueError, match="float16 or bfloat16"):
        T.autocast(T.float32)


def mlp(nn):
    return nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 8))


@pytest.mark.parametrize(
    ("device", "low"),
    [("cpu", "bfloat16"), ("webgpu", "float16"), ("cuda", "bfloat16"), ("cuda", "float16")],
    indirect=["device"],
)
def test_gradients_match_pytorch(device, low):
    torch.manual_seed(0)
    ours, theirs, x = mlp(nn).to(device), mlp(torch.nn), normal(12, 16)
    ours.load_state_dict({name: T.asarray(each) for name, each in theirs.state_dict().items()})
    with T.autocast(getattr(T, low)), torch.autocast("cpu", getattr(torch, low)):
        found = nn.mse_loss(ours(T.asarray(x, device=device)), T.ones((12, 8), device=device))
        expected = F.mse_loss(theirs(torch.tensor(x)), torch.ones(12, 8))
        found.backward()
    expected.backward()
    tolerance = 2 * T.finfo(getattr(T, low)).eps
    assert_close(found, expected, tolerance)
    for mine, other in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert mine.grad.dtype is T.float32
        assert_close(mine.grad, other.grad, tolerance)


def test_the_backward_pass_keeps_the_dtypes_of_the_forward_one():
    a = normal(5, 5)
    x = T.asarray(a, requires_grad=True)
    total = (x @ x).sum()
    with T.autocast():
        total.backward()
    assert_close(x.grad, a.sum(1) + a.sum(0)[:, None])


@pytest.mark.parametrize("norm", [nn.layer_norm, nn.rms_norm])
def test_a_norm_stores_its_result_in_the_low_precision(device, norm):
    x, w = T.asarray(normal(5, 16), device=device), T.asarray(normal(16, 16), dtype=T.bfloat16, device=device)
    before = device.launches
    with T.autocast():
        T.evaluate(first := (h := norm(x)) @ w, h @ w)
    assert device.launches - before == 3
    with T.fusion(False):
        assert h.tolist() == norm(x).tolist()
        assert first.tolist() == (norm(x).astype(T.bfloat16) @ w).tolist()


@only_on("cpu", "cuda")
@pytest.mark.parametrize("wrap", [lambda f: f, T.jit, T.jit(frozen=True)], ids=["eager", "jit", "frozen"])
def test_the_only_launches_that_it_adds_cast_each_weight_once(device, wrap):
    def launches_of(dtype, enabled):
        first, second = (nn.Linear(16, 16, device=device, dtype=dtype) for _ in range(2))
        x = T.asarray(normal(12, 16), dtype=dtype, device=device)

        @wrap
        @T.autocast(enabled=enabled)
        def step():
            first.zero_grad(), second.zero_grad()
            h = T.tanh(x)
            (first(h) * second(h) * first(h)).backward(x)

        for _ in range(3):
            step()
        before = device.launches
        step()
        return device.launches - before

    assert launches_of(T.float32, True) == launches_of(T.bfloat16, False) + 2


@pytest.mark.parametrize("wrap", [lambda f: f, T.jit, T.jit(frozen=True)], ids=["eager", "jit", "frozen"])
def test_a_write_outdates_the_cast_of_a_weight(wrap):
    w, x = T.ones((2, 2), requires_grad=True), T.ones((1, 2))

    @wrap
    @T.no_grad()
    def products():
        before = x @ w
        w[0] += 1
        return before, x @ w

    with T.autocast():
        for number in range(4):
            assert (x @ w)[0, 0].item() == 2 + number
            assert [y[0, 0].item() for y in products()] == [2 + number, 3 + number]


def test_a_weight_that_another_library_writes_is_cast_anew():
    w = T.from_dlpack(host := np.ones((1, 1), np.float32)).requires_grad_()
    with T.autocast():
        assert (w @ w).item() == 1
        host += 1
        assert (w @ w).item() == 4


def test_the_casts_are_freed_with_the_block():
    layer, x, device = nn.Linear(64, 64), T.ones((1, 64)), kp.device("cpu")
    T.evaluate(x, *layer.parameters())
    gc.collect()
    before = device.memory_used
    with T.no_grad(), T.autocast():
        T.evaluate(layer(x))
    assert device.memory_used == before


@pytest.mark.parametrize("frozen", [False, True])
def test_a_step_follows_the_block_that_it_is_called_in(frozen):
    x = T.asarray(normal(4, 4))
    step = T.jit(lambda x: x @ x, frozen=frozen)
    for dtype in (None, T.bfloat16, T.float16) * 3:
        with T.autocast(dtype or T.bfloat16, enabled=bool(dtype)):
            assert step(x).tolist() == (x @ x).tolist()
            assert step(x).dtype is (dtype or T.float32)


@only_on("cpu", "cuda")
def test_a_training_step_is_replayed(device):
    def make():
        model = mlp(nn).to(device)
        x, labels = T.asarray(normal(12, 16), device=device), T.arange(12, device=device) % 8
        step = training(T.autocast()(model.forward), T.optim.SGD(model.parameters(), 0.1))
        return step, lambda step, _: step(x, labels)

    step, call = assert_like_eager(make)
    assert is_replayed(call)
    assert step.recordings == 1
