"""Compares a backward kernel in f32 with central differences of the forward kernel in f64."""

import numpy as np

import kernelpy as kp


def values(*shape, seed=0, low=0.5, high=1.5):
    return np.random.default_rng([seed, *shape]).uniform(low, high, shape).astype(np.float32)


def blank(*shape):
    return np.zeros(shape, np.float32)


def gradients(kernel, grid, device, seeds, wanted, **args):
    grads = {name: np.zeros_like(args[name]) for name in wanted}
    kp.vjp(kernel)[grid](**args, grads=seeds | grads, device=device)
    return grads


def assert_gradients(kernel, grid, device, **args):
    """The outputs are the arguments whose names start with "out". Every other float array gets a gradient."""
    floats = {name: x for name, x in args.items() if isinstance(x, np.ndarray) and x.dtype.kind == "f"}
    seeds = {name: values(*x.shape, seed=len(name)) for name, x in floats.items() if name.startswith("out")}
    before = {name: x.copy() for name, x in floats.items()}, {name: x.copy() for name, x in seeds.items()}
    found = gradients(kernel, grid, device, seeds, floats.keys() - seeds, **args)
    np.testing.assert_equal((floats, seeds), before)

    def loss(name, index, step):
        wide = {each: x.astype(np.float64) for each, x in floats.items()}
        wide[name][index] += step
        kernel[grid](**args | wide)
        return sum((wide[output] * seed).sum() for output, seed in seeds.items())

    for name, gradient in found.items():
        expected = [(loss(name, at, 1e-6) - loss(name, at, -1e-6)) / 2e-6 for at in np.ndindex(gradient.shape)]
        assert np.any(expected), name
        np.testing.assert_allclose(gradient.ravel(), expected, 1e-4, 1e-5 * np.abs(expected).max(), err_msg=name)
