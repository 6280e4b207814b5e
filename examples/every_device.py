"""Runs one function, a product, a softmax and a reduction, on every device, and compares the whole results."""

import argparse
import sys

import numpy as np

import kernelpy as kp
import options
import tensor as T

TOLERANCE = 1e-5  # of the largest element


def attend(x: T.Tensor, w: T.Tensor) -> dict[str, T.Tensor]:
    scores = x @ w
    probs = T.nn.softmax(scores)
    return {"matmul": scores, "softmax": probs, "sum": T.sum(probs * scores, axis=0)}


def in_numpy(x: np.ndarray, w: np.ndarray) -> dict[str, np.ndarray]:
    scores = x.astype(np.float64) @ w
    probs = np.exp(scores) / np.exp(scores).sum(-1, keepdims=True)
    return {"matmul": scores, "softmax": probs, "sum": (probs * scores).sum(0)}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=options.device, action="append", help="may be repeated (default: all)")
    devices = parser.parse_args(arguments).device or kp.devices()
    generator = np.random.default_rng(0)
    x, w = generator.standard_normal((67, 45), np.float32), generator.standard_normal((45, 33), np.float32) / 7
    expected, disagreeing = in_numpy(x, w), []
    print(f"Largest differences from NumPy in f64, as fractions of the largest element:\n{'':<11}", end="")
    print("".join(f"{name:>10}" for name in expected))
    for device in devices:
        results = attend(T.asarray(x, device=device), T.asarray(w, device=device))
        errors = [abs(results[name].numpy() - right).max() / abs(right).max() for name, right in expected.items()]
        adapter = device.info["adapter"] + " (software)" * device.is_software
        print(f"{device.name:<11}{''.join(f'{error:10.1e}' for error in errors)}  {adapter}", flush=True)
        if not all(error <= TOLERANCE for error in errors):
            disagreeing.append(device.name)
    if disagreeing:
        sys.exit(f"the difference is over {TOLERANCE:g} on {', '.join(disagreeing)}")


if __name__ == "__main__":
    main()
