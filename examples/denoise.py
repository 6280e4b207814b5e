"""Denoises and equalises a photograph on every device present, and compares their results."""

import argparse
import math
import os
import statistics
import sys
import time

import numpy as np

import kernelpy as kp
import photographs
from filters import enhance
from photographs import LEVEL, Planes

# WebGPU drivers may round floats differently, and the tone curve magnifies that a little.
ALLOWED_DIFFERENCE = 1.0  # in 8-bit levels
INTERPRETED_PIXELS = 512 * 512  # as many as `reference` gets through in a few seconds
TIMING_SECONDS = 0.3


def centre(planes: Planes) -> Planes:
    """The middle of a picture that is too large for the interpreter, or else all of it."""
    _, height, width = planes.shape
    rows = min(height, max(math.isqrt(INTERPRETED_PIXELS), INTERPRETED_PIXELS // width))
    columns = min(width, INTERPRETED_PIXELS // rows)
    top, left = (height - rows) // 2, (width - columns) // 2
    return planes[:, top : top + rows, left : left + columns]


def timed_run(planes: Planes, device: kp.Device) -> tuple[Planes, float]:
    """The result and the median seconds that it takes, without compiling or copying."""
    picture = kp.asarray(planes, device=device)
    # The interpreter has only the translation to warm up, and a corner is enough for that.
    enhance(kp.asarray(planes[:, :2, :2], device=device) if device == "reference" else picture)
    device.synchronize()
    times: list[float] = []
    while sum(times) < TIMING_SECONDS:
        start = time.perf_counter()
        result = enhance(picture)
        device.synchronize()
        times.append(time.perf_counter() - start)
    return result.numpy(), statistics.median(times)


def largest_difference(a: Planes, b: Planes) -> float:
    return int((np.maximum(a, b) - np.minimum(a, b)).max()) / LEVEL


def compare_devices(planes: Planes, devices: list[kp.Device]) -> tuple[Planes, list[str]]:
    """Prints a row for each device. Returns the first compiled result and the devices that disagree."""
    reference = kp.device("reference")
    adapters = {device: device.info["adapter"] + " (software)" * device.is_software for device in [reference, *devices]}
    width = max(map(len, adapters.values()))

    def print_row(device: kp.Device, outcome: str) -> None:
        print(f"{device.name:<11}{adapters[device]:<{width}}  {outcome}", flush=True)

    sample = centre(planes)
    is_cropped = sample.shape != planes.shape
    if is_cropped:
        print(
            f"The interpreter is slow, so reference does only the central {size_of(sample)}. The others are timed\n"
            f"on the whole picture, and compared with reference on the centre and with {devices[0]} on the whole."
        )
    print(f"\n{'device':<11}{'adapter':<{width}}  {'time':>13}  largest difference from reference", flush=True)
    expected, seconds = timed_run(sample, reference)
    print_row(reference, f"{seconds * 1e3:10,.2f} ms")

    first, disagreeing = None, []
    for device in devices:
        try:
            result, seconds = timed_run(planes, device)
        except (kp.DeviceError, MemoryError) as error:
            # A device with small limits may refuse a large picture, but has no excuse for a small one.
            if first is None or not is_cropped:
                raise
            print_row(device, f"not run: {error}")
            continue
        first = result if first is None else first
        if is_cropped:
            on_centre = enhance(kp.asarray(sample, device=device)).numpy()
            difference = max(largest_difference(on_centre, expected), largest_difference(result, first))
        else:
            difference = largest_difference(result, expected)
        print_row(device, f"{seconds * 1e3:10,.2f} ms  {difference:.3f}")
        if difference > ALLOWED_DIFFERENCE:
            disagreeing.append(device.name)
    print(f"\nDifferences are in levels of 255, and {ALLOWED_DIFFERENCE:g} is allowed.")
    assert first is not None, "the cpu device is always present"
    return first, disagreeing


def size_of(planes: Planes) -> str:
    return f"{planes.shape[2]} x {planes.shape[1]} pixels"


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", nargs="?", help="a photograph (default: a sample with noise added)")
    parser.add_argument("--output", default="demo.png", help="the before-and-after PNG (default: %(default)s)")
    options = parser.parse_args(arguments)
    try:
        photograph = photographs.noisy_sample() if options.image is None else photographs.load(options.image)
    except photographs.UnreadablePhotographError as error:
        sys.exit(str(error))
    if options.image and os.path.exists(options.output) and os.path.samefile(options.image, options.output):
        sys.exit(f"the result would overwrite {options.image}: rename it, or choose another --output")

    print(f"{photograph.description}: {size_of(photograph.planes)}", flush=True)
    result, disagreeing = compare_devices(
        photograph.planes, [device for device in kp.devices() if device != "reference"]
    )
    try:
        photographs.save_before_and_after(photograph, result, options.output)
    except OSError as error:
        sys.exit(f"cannot write {options.output}: {error.strerror or error}")
    print(f"Wrote {options.output}: before on the left, after on the right.")
    if disagreeing:
        sys.exit(f"the difference is too large on {', '.join(disagreeing)}")


if __name__ == "__main__":
    main()
