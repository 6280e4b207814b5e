"""Finds, shrinks and explains the classic fault of a tiled matrix product: no barrier before the tiles are refilled.

python examples/missing_barrier.py
"""

import numpy as np

import kernelpy as kp
from kernelpy import kernel
from kernelpy.testing import ParityError, array, fuzz, output

TILE = 8


@kernel(workgroup=(TILE, TILE))
def matmul(a, b, c, waits_to_refill: kp.Const):
    a_tile, b_tile = kp.shared((TILE, TILE), kp.f32), kp.shared((TILE, TILE), kp.f32)
    i, j = kp.global_id(0), kp.global_id(1)
    row, column = kp.local_id(0), kp.local_id(1)
    (m, k), n = a.shape, b.shape[1]
    total = 0
    for start in range(0, k, TILE):
        a_tile[row, column] = a[i, start + column] if i < m and start + column < k else 0
        b_tile[row, column] = b[start + row, j] if j < n and start + row < k else 0
        kp.barrier()
        for step in range(TILE):
            total += a_tile[row, step] * b_tile[step, column]
        if waits_to_refill:
            kp.barrier()
    if i < m and j < n:
        c[i, j] = total


def check(waits_to_refill: bool) -> dict[str, int]:
    args = (array(kp.f32, "m, k"), array(kp.f32, "k, n"), output(kp.f32, "m, n"), waits_to_refill)
    return fuzz(matmul, grid="m, n", args=args, reference=np.matmul, max_examples=10)


def main() -> None:
    a, b = np.random.default_rng(0).random((2, TILE, TILE), np.float32)
    c = np.empty_like(a)
    matmul[c.shape](a, b, c, False)
    print(f"A test with one tile {'passes' if np.allclose(c, a @ b) else 'fails'}. Fuzzing the same kernel:\n")
    try:
        check(waits_to_refill=False)
    except ParityError as error:
        print(error)
    print("\nWith the second barrier:", flush=True)
    for name, count in check(waits_to_refill=True).items():
        print(f"  {name:<11}{count:>8,} elements agree")


if __name__ == "__main__":
    main()
