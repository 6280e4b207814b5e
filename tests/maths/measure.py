"""Prints the worst errors that docs/maths.md lists: `python -m tests.maths.measure [--exhaustive] [name ...]`."""

import argparse

import numpy as np

import kernelpy as kp
from tests.maths.functions import FUNCTIONS

SAMPLES = {np.float32: 2_000_000, np.float64: 30_000}


@kp.kernel
def compare_with_f64(function: kp.Const, floor: kp.Const, worst):
    """Each thread tries every f32 whose low 16 bits are its own number."""
    low = kp.global_id()
    for high in range(2**16):
        x = kp.bitcast(kp.u32(high) << 16 | kp.u32(low), kp.f32)
        result, truth = function(x), function(kp.f64(x))
        binade = kp.bitcast(kp.bitcast(max(abs(truth), floor(kp.f64(x)), 2.0**-126), kp.u64) >> 52 << 52, kp.f64)
        matches = (result == kp.f32(truth)) | (kp.isnan(result) & kp.isnan(truth))
        worst[low] = max(worst[low], kp.where(matches, 0, abs(result - truth) / binade * 2**23))


def exhaustive_error(function, device):
    worst = np.zeros(2**16)
    compare_with_f64[len(worst)](getattr(kp, function.name), function.floor, worst, device=device)
    return worst.max()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--device", type=kp.device, default="cpu")
    parser.add_argument("--exhaustive", action="store_true", help="try every f32 in functions of one argument")
    options = parser.parse_args()
    for function in FUNCTIONS:
        if options.names and function.name not in options.names:
            continue
        dtypes = [dtype for dtype in SAMPLES if options.device.supports(dtype)]
        errors = [function.worst_error(options.device, dtype, SAMPLES[dtype])[0] for dtype in dtypes]
        if options.exhaustive and function.arity == 1:
            errors[0] = exhaustive_error(function, options.device)
        print(f"{function.name:6}", *(f"{error:.2f}" for error in errors), flush=True)


if __name__ == "__main__":
    main()
