"""The demo against plain NumPy, and against the files that users will give it."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

import denoise
import filters
import kernelpy as kp
import photographs
from filters import BIN_WIDTH, BINS, RADIUS, WHITE
from photographs import LEVEL


def numpy_bilateral(planes):
    picture = planes.astype(np.float64)
    padded = np.pad(picture, [(0, 0), (RADIUS, RADIUS), (RADIUS, RADIUS)], constant_values=np.nan)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (2 * RADIUS + 1,) * 2, axis=(1, 2))
    near = np.exp(-0.5 * (np.arange(-RADIUS, RADIUS + 1) / filters.SPACE_SIGMA) ** 2)
    contrast = np.linalg.norm(windows - picture[..., None, None], axis=0)
    weights = np.outer(near, near) * np.exp(-0.5 * (contrast / filters.COLOUR_SIGMA) ** 2)
    return np.rint(np.nansum(weights * windows, axis=(-2, -1)) / np.nansum(weights, axis=(-2, -1)))


def numpy_brightness(planes):
    return np.tensordot([77, 150, 29], planes.astype(np.int64), 1) // 256


def numpy_histogram(planes):
    return np.bincount(numpy_brightness(planes).ravel() // BIN_WIDTH, minlength=BINS)


def numpy_equalise(planes):
    brightness = numpy_brightness(planes)
    shares = np.minimum(numpy_histogram(planes) / brightness.size, filters.CLIP_LIMIT / BINS)
    curve = np.cumsum([0, *(shares + (1 - shares.sum()) / BINS)]) * (WHITE + 1)
    equalised = np.interp(brightness, np.arange(BINS + 1) * BIN_WIDTH, curve)
    return np.rint(planes + equalised - brightness).clip(0, WHITE)


def random_pixels(*shape):
    return np.random.default_rng(1).integers(0, 256, shape, np.uint8)


def enhanced(planes, device):
    return filters.enhance(kp.asarray(planes, device=device)).numpy()


def loaded(image, path, **options):
    image.save(path, **options)
    return photographs.load(str(path))


@pytest.fixture(scope="module")
def sample():
    """Wider than a workgroup, and a multiple of nothing."""
    return photographs.noisy_sample().planes[:, 100:123, 100:401]


@pytest.fixture
def run_demo(tmp_path, monkeypatch):
    """Runs the command on `cpu` and `reference`, and returns the pixels that it wrote."""
    monkeypatch.setattr(kp, "devices", lambda: [kp.device("cpu"), kp.device("reference")])
    monkeypatch.setattr(denoise, "TIMING_SECONDS", 1e-9)
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        denoise.main(list(arguments))
        with Image.open("demo.png") as image:
            return np.asarray(image)

    return run


def test_pipeline_matches_numpy(device, sample):
    before = device.launches
    result = enhanced(sample, device)
    assert device.launches == before + 4
    np.testing.assert_allclose(result, numpy_equalise(numpy_bilateral(sample)), rtol=0, atol=LEVEL / 4)


def test_histogram_is_exact(device, sample):
    counts = kp.zeros(BINS, kp.i32, device)
    filters.histogram[sample.shape[1] * BINS](kp.asarray(sample, device=device), counts)
    np.testing.assert_array_equal(counts.numpy(), numpy_histogram(sample))


@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (9, 1), (2, 3)])
def test_tiny_pictures(device, sample, shape):
    planes = sample[:, : shape[0], : shape[1]]
    np.testing.assert_allclose(enhanced(planes, device), numpy_equalise(numpy_bilateral(planes)), rtol=0, atol=LEVEL)


@pytest.mark.parametrize("value", [0, 128 * LEVEL, WHITE])
def test_a_flat_picture_stays_flat_and_as_bright(device, value):
    result = enhanced(np.full((3, 5, 7), value, np.uint16), device)
    assert result.min() == result.max()
    assert abs(int(result.max()) - value) <= filters.CLIP_LIMIT * LEVEL


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [("1", "png"), ("L", "png"), ("LA", "png"), ("P", "gif"), ("RGB", "png"), ("RGBA", "png"), ("CMYK", "tif")],
)
def test_every_mode_loads_with_its_colours(tmp_path, mode, suffix):
    image = Image.fromarray(random_pixels(5, 7, 3)).convert(mode)
    planes = loaded(image, tmp_path / f"photo.{suffix}").planes
    assert planes.dtype == np.uint16
    np.testing.assert_array_equal(planes.transpose(1, 2, 0) / LEVEL, image.convert("RGB"))


@pytest.mark.parametrize("suffix", ["png", "tif", "pgm"])
def test_sixteen_bit_grey_keeps_every_bit(tmp_path, suffix):
    grey = np.array([[0, 1, 255], [256, 40001, WHITE]], np.uint16)
    np.testing.assert_array_equal(loaded(Image.fromarray(grey), tmp_path / f"photo.{suffix}").planes, [grey] * 3)


def test_floats_are_scaled_to_fit(tmp_path):
    image = Image.fromarray(np.array([[0, 1, 5, np.nan]], np.float32))
    np.testing.assert_array_equal(loaded(image, tmp_path / "photo.tif").planes[0], [[0, WHITE // 5, WHITE, 0]])


def test_exif_rotation_is_applied(tmp_path):
    pixels, exif = random_pixels(5, 7), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    planes = loaded(Image.fromarray(pixels), tmp_path / "photo.png", exif=exif).planes
    np.testing.assert_array_equal(planes[0] // LEVEL, np.rot90(pixels, -1))


def test_the_users_picture_is_shown_untouched_beside_the_result(run_demo, capsys):
    pixels = random_pixels(6, 9, 4)
    Image.fromarray(pixels).save("photo.png")
    before, after = np.hsplit(run_demo("photo.png"), 2)
    np.testing.assert_array_equal(before, pixels)
    np.testing.assert_array_equal(after[..., 3], pixels[..., 3])
    expected = numpy_equalise(numpy_bilateral(pixels[..., :3].transpose(2, 0, 1) * float(LEVEL))) / LEVEL
    np.testing.assert_allclose(after[..., :3].transpose(2, 0, 1), expected, rtol=0, atol=1)
    printed = capsys.readouterr().out
    assert "IR interpreter (software)" in printed
    assert "noise" not in printed


def test_the_sample_says_that_noise_was_added():
    assert "noise added" in photographs.noisy_sample().description


def test_the_interpreter_takes_only_the_centre_of_a_large_picture(run_demo, monkeypatch, capsys):
    monkeypatch.setattr(denoise, "INTERPRETED_PIXELS", 64)
    Image.fromarray(random_pixels(20, 30, 3)).save("photo.png")
    assert run_demo("photo.png").shape == (20, 60, 3)
    assert "central 8 x 8 pixels" in capsys.readouterr().out


def test_a_device_that_disagrees_fails_the_demo(run_demo, monkeypatch):
    monkeypatch.setattr(
        denoise, "enhance", lambda picture: picture if picture.device == "cpu" else filters.enhance(picture)
    )
    Image.fromarray(random_pixels(6, 9, 3)).save("photo.png")
    with pytest.raises(SystemExit, match="too large on cpu"):
        run_demo("photo.png")


@pytest.mark.parametrize("name", ["missing.jpg", "folder", "empty.png", "text.jpg", "truncated.jpg"])
def test_a_bad_file_gives_a_one_line_error(run_demo, name):
    Path("folder").mkdir()
    Path("empty.png").touch()
    Path("text.jpg").write_text("not a picture")
    Image.fromarray(random_pixels(64, 64, 3)).save("whole.jpg")
    Path("truncated.jpg").write_bytes(Path("whole.jpg").read_bytes()[:1500])
    with pytest.raises(SystemExit, match=rf"^cannot read {name}: [^\n]+$"):
        run_demo(name)
    assert not Path("demo.png").exists()


@pytest.mark.parametrize(("output", "message"), [("photo.png", "would overwrite"), ("no/demo.png", "cannot write")])
def test_a_bad_output_gives_an_error(run_demo, output, message):
    Image.fromarray(random_pixels(2, 2, 3)).save("photo.png")
    with pytest.raises(SystemExit, match=message):
        run_demo("photo.png", "--output", output)


@pytest.mark.parametrize(("example", "expected"), [("saxpy", "[1. 3. 5. 7. 9.]"), ("block_sums", "add up to 500500")])
def test_the_small_examples_run(device, monkeypatch, capsys, example, expected):
    monkeypatch.setattr(kp, "devices", lambda: [device])
    runpy.run_module(example, run_name="__main__")
    assert expected in capsys.readouterr().out
