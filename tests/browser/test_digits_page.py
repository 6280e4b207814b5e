"""The example's page, as a visitor uses it."""

import pytest

import digits
import digits_page
from tests.support.devices import only_on

_VISIT = """
const frame = document.body.appendChild(document.createElement("iframe"));
await new Promise((onload) => Object.assign(frame, { onload, src: url + "digits_page.html?steps=3" }));
const $ = (id) => frame.contentDocument.getElementById(id);
const until = async (test) => {
  while (!test() && $("status").className !== "failed") await new Promise((resolve) => setTimeout(resolve, 100));
};
const { left, top } = $("pad").getBoundingClientRect();
for (const [type, y] of [["pointerdown", 40], ["pointermove", 200], ["pointerup", 200]]) {
  $("pad").dispatchEvent(new PointerEvent(type, { bubbles: true, clientX: left + 100, clientY: top + y }));
}
await until(() => $("guess").textContent);
const found = Object.fromEntries(["status", "step", "accuracy", "guess"].map((id) => [id, $(id).textContent]));
found.points = $("raw").points.length;
frame.remove();
return found;
"""


@only_on("cpu")
def test_it_trains_and_classifies(device, request, tmp_path):
    if not request.config.option.require_chromium:
        pytest.skip("a software adapter takes a minute to compile it, so it runs with --require-chromium")
    page = request.getfixturevalue("page")
    digits_page.main(["--to", str(page.folder), "--no-serve"])
    found = page.browser.run(_VISIT, url=page.url)
    assert found["status"].startswith("Running on")
    assert (found["step"], found["points"]) == ("3", 3)
    in_python = digits.main(["--steps", "3", "--output", str(tmp_path / "loss.png")])
    assert float(found["accuracy"].removesuffix("%")) == pytest.approx(100 * in_python, abs=0.3)  # one digit
    assert found["guess"] in list("0123456789")
