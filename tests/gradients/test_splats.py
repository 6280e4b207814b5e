import pytest
from PIL import Image

import splats


def test_splats_come_closer_to_a_photograph(device, tmp_path):
    options = ["--device", device.name, "--size", "12", "--splats", "6", "--output", str(tmp_path / "splats.png")]
    assert splats.main([*options, "--steps", "6"]) > splats.main([*options, "--steps", "0"]) + 0.5
    assert Image.open(tmp_path / "splats.png").size == (24, 12)


def test_a_missing_photograph_is_named(capsys):
    with pytest.raises(SystemExit):
        splats.main(["missing.png"])
    assert "cannot read missing.png" in capsys.readouterr().err
