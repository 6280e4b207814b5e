"""Writes Hopper's matrix instruction, whose text names every accumulator and so differs for each width."""

from __future__ import annotations

from typing import NamedTuple

from kernelpy.ir.types import DType, bf16


class Wgmma(NamedTuple):
    dtype: DType
    width: int
    left_is_across: bool | None  # None if the left factor is in registers
    right_is_across: bool

    @property
    def name(self) -> str:
        left = "r" if self.left_is_across is None else int(self.left_is_across)
        return f"kp_Wgmma_{self.dtype}_{self.width}_{left}{self.right_is_across:d}"

    def definition(self) -> str:
        count, is_held = self.width // 2, self.left_is_across is None
        inputs = [*(f'"r"(a[{k}])' for k in range(4)), '"l"(b)'] if is_held else ['"l"(a)', '"l"(b)']
        inputs.append('"r"((u32)adds)')
        *left, right, adds = (f"%{count + k}" for k in range(len(inputs)))
        transposes = [self.right_is_across] if is_held else [self.left_is_across, self.right_is_across]
        operands = [
            _braced([f"%{k}" for k in range(count)]),
            _braced(left) if is_held else left[0],
            right,
            "adds, 1, 1",  # negates neither factor
            *(f"{flag:d}" for flag in transposes),
        ]
        instruction = f"wgmma.mma_async.sync.aligned.m64n{self.width}k16.f32.{self.dtype}.{self.dtype}"
        outputs = ", ".join(f'"+f"(d[{k}])' for k in range(count))
        return f"""\
struct {self.name} {{
    static constexpr bool is_held = {is_held:d}, is_bf16 = {self.dtype is bf16:d};
    static __device__ __forceinline__ void step(f32* d, {"const u32*" if is_held else "u64"} a, u64 b, bool adds) {{
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
        asm volatile("{{ .reg .pred adds; setp.ne.b32 adds, {adds}, 0; {instruction} {", ".join(operands)}; }}"
            : {outputs}
            : {", ".join(inputs)});
#endif
    }}
}};"""


def _braced(registers: list[str]) -> str:
    return f"{{{', '.join(registers)}}}"
