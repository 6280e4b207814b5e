import numpy as np
import pytest

import kernelpy as kp
import tensor as T
from tensor import nn
from tests.support.tensors import assert_close, channels_last, is_channels_last, normal

HOST = normal(2, 8, 3, 5)


def test_elementwise_results_lie_as_their_first_whole_operand_does():
    x, plain, column = channels_last(T.asarray(HOST)), T.asarray(HOST), T.asarray(HOST[0, :, :1, :1])
    for result in (
        column * x + 1,
        x + plain,
        x.astype(T.float64),
        x.clip(0, 1),
        nn.dropout(x),
        T.where(x > 0, plain, 0),
    ):
        assert is_channels_last(result)
    for result in (plain + x, x.clone(), T.zeros_like(x), T.broadcast_to(column, x.shape) * 2):
        assert np.from_dlpack(result).flags.c_contiguous


def test_what_follows_a_norm_lies_alike_with_fusion_and_without():
    def strides():
        return np.from_dlpack(nn.layer_norm(channels_last(T.asarray(HOST))) * 2).strides

    assert strides() == T.fusion(False)(strides)()


def test_a_join_keeps_an_order_that_its_parts_share():
    x, plain = channels_last(T.asarray(HOST)), T.asarray(HOST)
    joined = T.concat([x, x[:, :1], x * 2], axis=1)
    assert is_channels_last(joined)
    np.testing.assert_array_equal(joined.numpy(), np.concatenate([HOST, HOST[:, :1], HOST * 2], 1))
    assert np.from_dlpack(T.concat([x, plain])).flags.c_contiguous


def test_a_chain_is_read_and_reduced_in_memory_order_whether_or_not_it_fuses(device):
    x = channels_last(T.asarray(HOST, device=device))
    with T.fusion(False):
        separate = (x * x).sum((0, 2, 3)).numpy()
    assert_close(separate, (HOST * HOST).sum((0, 2, 3)))
    assert_close(fused := (x * x).sum((0, 2, 3)), separate)
    assert device.family == "webgpu" or (fused.numpy() == separate).all()
    assert (x * x).argmax().item() == (HOST * HOST).argmax()


def test_a_reshape_computes_a_pending_result_straight_into_its_copy():
    x = channels_last(T.asarray(HOST))
    before = x.device.launches
    np.testing.assert_array_equal((x + 1).reshape(2, -1).numpy(), (HOST + 1).reshape(2, -1))
    assert x.device.launches - before == 1


def test_a_product_is_no_epilogue_of_another_order():
    a = normal(6, 6)
    x = T.asarray(a)
    assert_close(result := x.T + x @ x, a.T + a @ a)
    assert np.from_dlpack(result).flags.f_contiguous


def test_gradients_keep_the_order_through_views_and_writes():
    def loss(x):
        y = x * 2
        y[:, 1:3] *= x[:, :2]
        return (y[:, :, 1:] ** 2).sum()

    x, plain = channels_last(T.asarray(HOST)).requires_grad_(), T.asarray(HOST, requires_grad=True)
    loss(x).backward()
    loss(plain).backward()
    assert_close(x.grad, plain.grad.numpy())
    assert is_channels_last(x.grad)
    plain.grad = None
    plain.backward(x.detach())
    assert np.from_dlpack(plain.grad).flags.c_contiguous


@pytest.mark.parametrize("frozen", [False, True])
def test_a_channels_last_parameter_trains_with_no_copies(frozen, tmp_path):
    def train(make):
        w = nn.Parameter(make(T.asarray(HOST)))
        optimiser = T.optim.Adam([w], lr=0.1)

        def run():
            optimiser.zero_grad()
            (y := w * w).backward(y.detach())
            optimiser.step()
            return y.detach()

        step = T.jit(run, frozen=frozen)
        step()
        T.save(optimiser.state_dict(), tmp_path / "state")
        optimiser.load_state_dict(T.load(tmp_path / "state"))
        results = [step().numpy() for _ in range(3)]
        before = kp.device("cpu").launches
        run()
        return np.stack(results), kp.device("cpu").launches - before

    (actual, launches), (expected, usual_launches) = train(channels_last), train(T.asarray)
    np.testing.assert_array_equal(actual, expected)
    assert launches == usual_launches


def test_a_mapped_refuses_what_is_no_order():
    with pytest.raises(ValueError, match=r"\(0, 0\) is not an order"):
        kp.lib.Mapped(abs, [HOST[0, 0]], (3, 5), kp.f32, order=(0, 0))
