"""Linear attention with a decay, by chunks. Its derived backward pass checkpoints the state between them.

python examples/linear_attention.py [--device cuda] [--dtype bf16]
"""

import math

import torch

import kernelpy as kp
from against_torch import compare, parse
from kernelpy import kernel, tile

HEADS, DIM, CHUNK = 32, 64, 64


@kernel(fast_math=True)
def linear_attention(q, k, v, rates, out):
    """`state = exp(-rate) * state + outer(k[t], v[t])`, and then `out[t] = q[t] @ state`."""
    head = kp.global_id()
    rate, row, column = rates[head], tile.rows(CHUNK), tile.columns(CHUNK)
    within = kp.exp(kp.where(row >= column, rate * (column - row), -math.inf))
    since_start, until_end = kp.exp(-rate * (row + 1)), kp.exp(-rate * (CHUNK - 1 - row))
    state = tile.zeros((DIM, DIM))
    for start in range(0, q.shape[1], CHUNK):
        query, key, value = (tile.load(x[head], (start, 0), (CHUNK, DIM)) for x in (q, k, v))
        own = (query @ key.T * within).astype(v.dtype) @ value
        tile.store(out[head], (start, 0), own + query @ state.astype(q.dtype) * since_start)
        state = state * kp.exp(-rate * CHUNK) + (key * until_end).astype(k.dtype).T @ value


op = kp.interop.torch_op(linear_attention, outputs=lambda q, *_: {"out": (q.shape, q.dtype)}, grid=lambda q, *_: len(q))


def formula(q, k, v, rates):
    """The same chunks, with all the products that need no state done at once."""
    length, rates = q.shape[1], rates[:, None, None, None]
    q, k, v = (torch.nn.functional.pad(x, (0, 0, 0, -length % CHUNK)).unflatten(1, (-1, CHUNK)) for x in (q, k, v))
    row = torch.arange(CHUNK, device=q.device)[:, None]
    own = (q @ k.mT * torch.exp(rates * (row.T - row).clamp(max=0)).tril()).to(v.dtype) @ v
    states = [q.new_zeros(len(q), DIM, DIM)]
    for added in ((k * torch.exp(-rates * (CHUNK - 1 - row))).to(k.dtype).mT @ v).unbind(1)[:-1]:
        states.append(states[-1] * torch.exp(-rates[:, 0] * CHUNK) + added)
    earlier = q @ torch.stack(states, 1).to(q.dtype) * torch.exp(-rates * (row + 1))
    return (own + earlier).flatten(1, 2)[:, :length].to(q.dtype)


def main(argv: list[str] | None = None) -> None:
    options = parse(__doc__, argv)
    compare(op, formula, [*torch.randn(3, HEADS, options.length, DIM), torch.logspace(-3, -1, HEADS)], options)


if __name__ == "__main__":
    main()
