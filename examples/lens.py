"""Follows red, green and blue light through a lens, by the angular spectrum method.

A Fourier transform splits the light behind the lens into plane waves. Each gains its own phase as it travels, and the
inverse transform adds them up again. The picture has the beam from the side, and then the plane of the green focus,
magnified. Lengths are in millimetres.
"""

import math

import numpy as np
from PIL import Image

import tensor as T
from options import at_least, parser_with_device

WAVELENGTHS = 640e-6, 540e-6, 450e-6
INDICES = 1.778, 1.793, 1.819  # of refraction, in a dense flint glass, which bends blue the most
FOCAL_LENGTH = 50.0  # for green
DIAMETER = 1.0
WIDTH = 2.0  # of the square that is simulated; light that leaves it comes back on the other side
MAGNIFICATION = 8


def behind_the_lens(size):
    """The amplitude of a plane wave that has just passed, with the shape (colour, y, x)."""
    x = (T.arange(size) - size // 2) * (WIDTH / size)
    radius_squared = x[:, None] ** 2 + x**2
    powers = [(index - 1) / (INDICES[1] - 1) / FOCAL_LENGTH for index in INDICES]
    delays = T.asarray([math.pi * power / wavelength for power, wavelength in zip(powers, WAVELENGTHS, strict=True)])
    return T.where(radius_squared <= (DIAMETER / 2) ** 2, T.exp(-1j * delays[:, None, None] * radius_squared), 0)


def phases_per_millimetre(size):
    """What each plane wave loses against one along the axis."""
    frequency, wavelength = T.fft.fftfreq(size, d=WIDTH / size), T.asarray(WAVELENGTHS)[:, None, None]
    sine_squared = wavelength**2 * (frequency[:, None] ** 2 + frequency**2)
    return 2 * math.pi / wavelength * sine_squared / (1 + T.sqrt(1 - sine_squared))  # 1 - cosine would cancel


def simulate(size, steps):
    """The intensities in the middle row at each distance up to twice the focal length, and in the focal plane."""
    spectrum, lag = T.fft.fft2(behind_the_lens(size)), phases_per_millimetre(size)

    def intensity(distance):
        return T.abs(T.fft.ifft2(spectrum * T.exp(-1j * distance * lag))) ** 2

    rows = [intensity(2 * FOCAL_LENGTH * step / steps)[:, size // 2].numpy() for step in range(steps)]
    return np.stack(rows, axis=-1), intensity(FOCAL_LENGTH).numpy()


def first_dark_ring(row):
    """Its radius, from the intensities along a row through the focus."""
    outwards = row[len(row) // 2 :]
    return np.argmax(np.diff(outwards) > 0) * WIDTH / len(row)


def draw(side, focal_plane):
    """With a logarithmic brightness, since the focus is a thousand times as bright as the beam."""
    size = focal_plane.shape[-1]
    middle = slice(size // 2 - size // (2 * MAGNIFICATION), size // 2 + size // (2 * MAGNIFICATION) + 1)
    parts = []
    for planes, width in ((side, 2 * size), (focal_plane[:, middle, middle], size)):
        brightness = np.log1p(4 * planes) / np.log1p(4 * focal_plane.max())
        pixels = np.rint(255 * brightness.clip(0, 1)).astype(np.uint8).transpose(1, 2, 0)
        parts.append(Image.fromarray(pixels).resize((width, size), Image.BICUBIC))
    return Image.fromarray(np.hstack(parts))


def main(arguments=None):
    parser = parser_with_device(__doc__)
    parser.add_argument("--size", type=at_least(128), default=512, help="samples across the square")
    parser.add_argument("--steps", type=at_least(1), default=256, help="distances from the lens")
    parser.add_argument("--output", default="lens.png")
    options = parser.parse_args(arguments)
    with T.default_device(options.device):
        side, focal_plane = simulate(options.size, options.steps)
    try:
        draw(side, focal_plane).save(options.output, "PNG")
    except OSError as error:
        parser.error(str(error))
    radius, airy = first_dark_ring(focal_plane[1, options.size // 2]), 1.22 * WAVELENGTHS[1] * FOCAL_LENGTH / DIAMETER
    print(f"The first dark ring of green has a radius of {radius:.3f} mm, to the nearest {WIDTH / options.size:.3f}.")
    print(f"Airy's formula gives {airy:.3f} mm. Wrote {options.output}.")
    return radius


if __name__ == "__main__":
    main()
