"""Reads any picture that Pillow can open as three planes of u16, and writes two side by side."""

from dataclasses import dataclass

import numpy as np
import skimage.data
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from filters import WHITE

Planes = NDArray[np.uint16]
LEVEL = WHITE // 255  # one step of an 8-bit picture

_SAMPLE_NOISE = 0.06


class UnreadablePhotographError(Exception):
    """A file that is missing, damaged or not a picture."""


@dataclass(frozen=True)
class Photograph:
    description: str
    planes: Planes
    alpha: Image.Image | None = None
    colour_profile: bytes | None = None


def noisy_sample() -> Photograph:
    clean = skimage.data.astronaut().transpose(2, 0, 1) / 255
    noisy = clean + np.random.default_rng(0).normal(0, _SAMPLE_NOISE, clean.shape)
    credit = "Eileen Collins, by NASA (public domain, from scikit-image)"
    return Photograph(f"{credit}, with {_SAMPLE_NOISE:.0%} Gaussian noise added", _quantise(noisy))


def load(path: str) -> Photograph:
    try:
        with Image.open(path) as stored:
            image = ImageOps.exif_transpose(stored)
        if image.mode.startswith(("I", "F")):  # Pillow would clip these to 255 rather than scale them
            return Photograph(path, np.stack([_deep_grey(image)] * 3))
        pixels = image.convert("RGBA" if image.has_transparency_data else "RGB")
    except UnidentifiedImageError:
        raise UnreadablePhotographError(f"cannot read {path}: not a picture in a format that Pillow knows") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UnreadablePhotographError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    return Photograph(
        path,
        np.asarray(pixels)[..., :3].transpose(2, 0, 1).astype(np.uint16, order="C") * LEVEL,
        alpha=pixels.getchannel("A") if pixels.mode == "RGBA" else None,
        # A grey or CMYK profile does not describe the converted pixels.
        colour_profile=image.info.get("icc_profile") if image.mode in ("RGB", "RGBA", "P") else None,
    )


def save_before_and_after(photograph: Photograph, after: Planes, path: str) -> None:
    planes = np.concatenate([photograph.planes, after], axis=2)
    image = Image.merge(
        "RGB", [Image.fromarray(np.rint(plane / np.float32(LEVEL)).astype(np.uint8)) for plane in planes]
    )
    if photograph.alpha is not None:
        image.putalpha(Image.fromarray(np.tile(np.asarray(photograph.alpha), 2)))
    image.save(path, "PNG", compress_level=1, icc_profile=photograph.colour_profile)


def _deep_grey(image: Image.Image) -> Planes:
    values = np.nan_to_num(np.asarray(image, np.float64), posinf=0, neginf=0)
    # Floats and 32-bit integers declare no range, so widen the usual one to fit.
    black, white = min(values.min(), 0), max(values.max(), 1 if image.mode == "F" else WHITE)
    return _quantise((values - black) / (white - black))


def _quantise(fractions: NDArray[np.float64]) -> Planes:
    return np.rint(fractions.clip(0, 1) * WHITE).astype(np.uint16, order="C")
