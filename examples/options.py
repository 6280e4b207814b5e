"""The command-line options that the tensor examples share."""

import argparse
from collections.abc import Callable

import kernelpy as kp


def parser_with_device(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", type=device, default="cpu", help="cpu (the default), cuda, webgpu or vulkan")
    return parser


def device(name: str) -> kp.Device:
    try:
        return kp.device(name)
    except kp.DeviceError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def at_least(lowest: int, kind: Callable[[str], float] = int) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not kind(text) >= lowest:
            raise argparse.ArgumentTypeError(f"must be at least {lowest}, but is {text}")
        return kind(text)

    return number


def fraction(text: str) -> float:
    if not 0 < float(text) <= 1:
        raise argparse.ArgumentTypeError(f"must be above 0 and at most 1, but is {text}")
    return float(text)
