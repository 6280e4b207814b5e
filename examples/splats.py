"""Fits Gaussian splats to a photograph, by gradient descent through a derived backward kernel."""

import math
from typing import NamedTuple

import numpy as np
import skimage.data
from PIL import Image
from tqdm import trange

import kernelpy as kp
import photographs
from filters import WHITE
from options import at_least, parser_with_device

REACH = 9  # the squared distance, in a splat's own units, beyond which it is taken to be 0
LEARNING_RATE = 0.06


class Splats(NamedTuple):
    """Lengths are in units of the first spacing between splats, so that one learning rate suits all three."""

    centre: kp.Array
    to_own_units: kp.Array  # a 2x2 matrix each, which gives a splat its size, stretch and angle
    colour: kp.Array


@kp.kernel
def render(splats, pixel_size, picture):
    row, column = kp.global_id(0), kp.global_id(1)
    here = kp.vec2(column + 0.5, row + 0.5) * pixel_size
    total, weights = kp.vec3(0), 1e-3
    for s in range(len(splats.centre)):
        offset = kp.mat2(splats.to_own_units[s]) @ (here - splats.centre[s])
        distance = kp.dot(offset, offset)
        if distance < REACH:
            weight = kp.exp(-distance)
            total += weight * kp.vec3(splats.colour[s])
            weights += weight
    picture[row, column] = total / weights


@kp.kernel
def subtract(picture, target, error):
    at = kp.global_id(0), kp.global_id(1)
    error[at] = kp.vec3(picture[at]) - target[at]


@kp.kernel
def adam(values, gradient, mean, variance, step, rate):
    i = kp.global_id()
    mean[i] += 0.1 * (gradient[i] - mean[i])
    variance[i] += 0.01 * (gradient[i] ** 2 - variance[i])
    values[i] -= rate * mean[i] / (1 - 0.9**step) / (kp.sqrt(variance[i] / (1 - 0.99**step)) + 1e-8)
    gradient[i] = 0


def scatter(target, count, pixel_size):
    """Round splats at evenly spread places, each with the colour that is there."""
    height, width, _ = target.shape
    fractions = np.stack([np.arange(count) * (math.sqrt(5) - 1) / 2 % 1, (np.arange(count) + 0.5) / count], axis=1)
    pixels = fractions * (width, height)
    columns, rows = pixels.astype(int).T
    return Splats(pixels * pixel_size, np.tile(1.5 * np.eye(2), (count, 1, 1)), target[rows, columns])


def fit(target, count, steps, device):
    """The picture that the fitted splats make."""
    grid = target.shape[:2]
    pixel_size = math.sqrt(count / math.prod(grid))
    splats = Splats(*(kp.asarray(field, kp.f32, device) for field in scatter(target, count, pixel_size)))
    gradients, means, variances = ([kp.zeros(field.shape, kp.f32, device) for field in splats] for _ in range(3))
    goal, (picture, error) = (
        kp.asarray(target, device=device),
        (kp.empty(target.shape, kp.f32, device) for _ in range(2)),
    )
    # The gradient of half the squared error, by the picture, is the error.
    grads = {"picture": error} | {f"splats.{name}": each for name, each in zip(Splats._fields, gradients, strict=True)}
    for step in (progress := trange(steps, desc="fitting", unit="step")):
        render[grid](splats, pixel_size, picture)
        subtract[grid](picture, goal, error)
        kp.vjp(render)[grid](splats, pixel_size, picture, grads=grads)
        rate = LEARNING_RATE * (1 - step / steps)
        for arrays in zip(splats, gradients, means, variances, strict=True):
            adam[arrays[0].size](*(array.reshape(-1) for array in arrays), step + 1, rate)
        if step % 10 == 0:
            progress.set_postfix(psnr=f"{psnr(error.numpy()):.1f} dB", refresh=False)
    render[grid](splats, pixel_size, picture)
    return picture.numpy().clip(0, 1)


def psnr(error):
    return -10 * math.log10(max(np.mean(error**2), 1e-10))


def shrunk(planes, size):
    """The picture as rows of RGB from 0 to 1, with no side longer than `size`."""
    scale = min(1, size / max(planes.shape[1:]))
    width, height = (max(1, round(length * scale)) for length in planes.shape[:0:-1])
    channels = [Image.fromarray(plane / np.float32(WHITE)).resize((width, height), Image.BOX) for plane in planes]
    return np.stack(channels, axis=-1)


def as_planes(picture):
    return np.rint(picture * WHITE).astype(np.uint16).transpose(2, 0, 1)


def main(arguments=None):
    parser = parser_with_device(__doc__)
    parser.add_argument("photograph", nargs="?", help="by default, NASA's portrait of Eileen Collins (public domain)")
    parser.add_argument("--splats", type=at_least(1), default=600)
    parser.add_argument("--steps", type=at_least(0), default=300)
    parser.add_argument("--size", type=at_least(1), default=192, help="of the picture's longer side, in pixels")
    parser.add_argument("--output", default="splats.png")
    options = parser.parse_args(arguments)
    try:
        if options.photograph:
            planes = photographs.load(options.photograph).planes
        else:
            planes = as_planes(skimage.data.astronaut() / 255)
        target = shrunk(planes, options.size)
        picture = fit(target, options.splats, options.steps, options.device)
        original = photographs.Photograph("", as_planes(target))
        photographs.save_before_and_after(original, as_planes(picture), options.output)
    except (photographs.UnreadablePhotographError, OSError) as error:
        parser.error(str(error))
    quality = psnr(picture - target)
    print(f"{options.splats} splats on {options.device} reach {quality:.1f} dB. Wrote {options.output}.")
    return quality


if __name__ == "__main__":
    main()
