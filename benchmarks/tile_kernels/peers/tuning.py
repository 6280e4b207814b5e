"""What the peers share: descriptors for TMA, and the order of a product's tiles."""

import functools
import itertools

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor


def described(x):
    """Its block is set by `with_blocks`, once a configuration is chosen."""
    return TensorDescriptor.from_tensor(x, [1] * (x.ndim - 1) + [16])


def with_blocks(**blocks: tuple[str | int, ...]):
    """A configuration's hook, which gives each named descriptor its block. A string names an argument or a setting."""

    def hook(arguments):
        for name, block in blocks.items():
            arguments[name].block_shape = [arguments.get(length, length) for length in block]

    return hook


def product_configs(shapes, hook, **choices: tuple[int, ...]):
    """Each shape is rows, columns, depth, warps and stages. It is tried with every combination of the choices."""
    return [
        triton.Config(
            {"ROWS": rows, "COLUMNS": columns, "DEPTH": depth, **dict(zip(choices, chosen, strict=True))},
            num_warps=warps,
            num_stages=stages,
            pre_hook=hook,
        )
        for rows, columns, depth, warps, stages in shapes
        for chosen in itertools.product(*choices.values())
    ]


def product_grid(m, n):
    """A program for each tile; or under PERSISTENT, one for each multiprocessor."""

    def grid(settings):
        tiles = triton.cdiv(m, settings["ROWS"]) * triton.cdiv(n, settings["COLUMNS"])
        return (min(tiles, _multiprocessors()) if settings.get("PERSISTENT") else tiles,)

    return grid


@functools.cache
def _multiprocessors():
    return torch.cuda.get_device_properties().multi_processor_count


@triton.jit
def origin(number, m, n, ROWS: tl.constexpr, COLUMNS: tl.constexpr, BAND: tl.constexpr):
    """Tiles run down a band of rows before they move across, so that those that run together share the cache."""
    in_band = BAND * tl.cdiv(n, COLUMNS)
    first, within = number // in_band * BAND, number % in_band
    height = tl.minimum(tl.cdiv(m, ROWS) - first, BAND)
    return (first + within % height) * ROWS, within // height * COLUMNS
