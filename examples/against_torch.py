"""Checks an op and its derived gradients against PyTorch in f64, and times both passes."""

import argparse
from collections.abc import Callable, Sequence

import torch
from torch.utils.benchmark import Timer

Function = Callable[..., torch.Tensor]

DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16}
TOLERANCES = {"f32": 1e-4, "bf16": 2e-2}  # as a share of the largest element


def parse(description: str | None, argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--dtype", choices=list(DTYPES), default="f32")
    parser.add_argument("--length", type=int, default=2048, help="of the sequence")
    parser.add_argument("--no-timing", action="store_true", help="only check the results")
    options = parser.parse_args(argv)
    if options.length < 1:
        parser.error("--length must be at least 1")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch finds no NVIDIA GPU")
    torch.manual_seed(0)
    return options


def compare(op: Function, formula: Function, inputs: Sequence[torch.Tensor], options: argparse.Namespace) -> None:
    """The float inputs of one dimension stay in f32."""
    inputs = [x.to(options.device, DTYPES[options.dtype] if x.ndim > 1 else x.dtype) for x in inputs]
    exact = [x.double() if x.is_floating_point() else x for x in inputs]
    seed = torch.randn_like(op(*inputs))
    pairs = zip(both_passes(op, inputs, seed), both_passes(formula, exact, seed), strict=True)
    error = max(((ours - theirs).abs().max() / theirs.abs().max().clamp(min=1e-3)).item() for ours, theirs in pairs)
    print(f"largest error in the result and the gradients: {error:.1e}")
    if not error <= TOLERANCES[options.dtype]:
        raise SystemExit(f"that is more than {TOLERANCES[options.dtype]}")
    if options.no_timing:
        return
    for name, function in {"kernelpy": op, "PyTorch": formula, "torch.compile": torch.compile(formula)}.items():
        both_passes(function, inputs, seed)  # which compiles
        names = {"both_passes": both_passes, "call": (function, inputs, seed)}
        timer = Timer("both_passes(*call)", globals=names, num_threads=torch.get_num_threads())
        print(f"{name:>14}: {timer.blocked_autorange(min_run_time=2).median * 1000:8.2f} ms, forward and backward")


def both_passes(function: Function, inputs: Sequence[torch.Tensor], seed: torch.Tensor) -> list[torch.Tensor]:
    inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    result = function(*inputs)
    return [result.detach(), *torch.autograd.grad(result, [x for x in inputs if x.requires_grad], seed.to(result))]
