import re

import kernelpy as kp
from kernelpy.ir.types import ALL_DTYPES


def test_the_manuals_table_of_dtypes_is_what_devices_say(device, request):
    manual = (request.config.rootpath / "docs" / "devices.md").read_text(encoding="utf-8")
    section = manual.partition("\n## Dtypes\n")[2].partition("\n## ")[0]
    header, _, *rows = (line.strip("| ").split(" | ") for line in section.splitlines() if line.startswith("|"))
    (column,) = (at for at, title in enumerate(header) if f"`{device.name.partition(':')[0]}`" in title)
    features = set(kp.to_wgpu(device).features) if device.family == "webgpu" else set()

    def holds(cell):
        return set(re.findall("`(.*?)`", cell)) <= features if cell.startswith("With") else cell == "Yes"

    stated = {name: holds(row[column]) for row in rows for name in row[0].split(", ")}
    assert stated == {str(dtype): device.supports(dtype) for dtype in ALL_DTYPES}
