"""Bundles of plain kernels, in Chromium."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import kernelpy as kp
from tests.support import tint
from tests.support.chromium import PageError
from tests.support.devices import only_on

pytestmark = [only_on("cpu"), pytest.mark.usefixtures("device")]


@kp.kernel
def pick(table, where, total, out):
    i = kp.global_id()
    out[i] = table[where[i]]
    kp.atomic_add(total, 0, 1)


def export_pick(folder, name="where", **options):
    table, where = kp.asarray(np.arange(6, dtype=np.float32) * 1.5), kp.asarray([[0, 1], [2, 3]])
    total = kp.zeros(1, kp.i32)
    with kp.capture(for_export=True) as graph:
        out = kp.empty(4)
        pick[4](table, where.reshape(4), total, out)
    kp.export(
        graph, to=folder, inputs={name: where}, outputs={"out": out}, state={"table": table, "total": total}, **options
    )


def test_a_page_runs_kernels_and_keeps_their_state(page):
    export_pick(page.folder)
    assert page.run(where=[[5, 0], [-1, 2]])["out"].tolist() == [7.5, 0, 7.5, 3]
    in_order = """
        const where = new Int32Array([1, 1, 1, 1]);
        const calls = [bundle.set("table", [9, 8, 7, 6, 5, 4]), bundle.run({ where })];
        where.fill(2);
        calls.push(bundle.run({ where }), bundle.get("total"));
        calls.push(bundle.reset(), bundle.get("total"), bundle.run({ where }));
        return (await Promise.all(calls)).filter(Boolean).map((result) => (result.out ?? result).data[0]);"""
    assert page(in_order) == [8, 7, 12, 0, 3]


def test_updates_from_many_threads_are_atomic(page):
    @kp.kernel
    def tally(x, counts, products):
        value = x[kp.global_id()]
        counts[value] += 1
        products[value] *= -1

    x = kp.zeros(301, kp.i32)
    with kp.capture(for_export=True) as graph:
        counts, products = kp.zeros(3, kp.u8), kp.lib.map(lambda zero: zero + 1, kp.zeros(3), dtype=kp.f32)
        tally[301](x, counts, products)
    kp.export(graph, to=page.folder, inputs={"x": x}, outputs={"counts": counts, "products": products})
    results = page.run(x=[k % 3 for k in range(301)])
    assert (results["counts"].tolist(), results["products"].tolist()) == ([101, 100, 100], [-1, 1, 1])


def test_mistakes_have_clear_messages(page):
    export_pick(page.folder)
    for call, message in [
        ("run({ where: [0, 1, 2] })", r'RangeError: "where" must have the shape \[2, 2\], which is 4 .* has 3'),
        ("run({ where: [[0, 1, 2, 3]] })", r"shape \[2, 2\], not \[1, 4\]"),
        ("run({ where: { data: new Int32Array(4), shape: [4] } })", r"shape \[2, 2\], not \[4\]"),
        ("run({ where: [[0, 1], [2]] })", "rows differ in length"),
        ("run({ where: new Float32Array(4) })", "TypeError: .* holds i32, .*Int32Array, not Float32Array"),
        ("run({ where: [0, 1, 2.5, 3] })", "holds i32, but element 2 is 2.5"),
        ("run({})", 'main needs the input "where"'),
        ("run({ were: 1 })", 'no input of main named "were"; the names are "where"'),
        ("run('mane')", 'no function named "mane"; the names are "main"'),
        ("get('tables')", 'no state named "tables"; the names are "table", "total"'),
        (
            "run({ where: [0, -7, 2, 3] })",
            r"(?s)IndexError: in kernel pick: index -7 .*(6,).\n  test_kernels.py, .*out\[i\] =",
        ),
    ]:
        with pytest.raises(PageError, match=message):
            page(f"await bundle.{call}")
    assert page.run(where=[0, 1, 2, 3])["out"].tolist() == [0, 1.5, 3, 4.5]
    with pytest.raises(PageError, match="WebGPU has no adapter"):
        page(
            "navigator.gpu.requestAdapter = async () => null;"
            "await load().finally(() => delete navigator.gpu.requestAdapter)"
        )
    with pytest.raises(PageError, match=r"manifest\.json: the server answered 404"):
        page("await load('/nowhere')")
    manifest = json.loads((page.folder / "manifest.json").read_text())
    (page.folder / "later").mkdir()
    (page.folder / "later/manifest.json").write_text(json.dumps(manifest | {"version": 99}))
    with pytest.raises(PageError, match="format version 99, but"):
        page("await load(url + 'later')")
    with pytest.raises(PageError, match="has been destroyed"):
        page("bundle.destroy(); await bundle.get('total')")


def test_the_pages_own_device_outlives_a_bundle(page):
    export_pick(page.folder, examples=True)
    script = """
        const device = await (await navigator.gpu.requestAdapter()).requestDevice();
        (await load(url, { device })).destroy();
        const other = await load(url, { device });
        return [other.device === device, (await other.run(await other.examples())).out.data];"""
    assert page(script) == [True, [0, 1.5, 3, 4.5]]


@pytest.mark.parametrize(("examples", "output"), [(True, "0, 1.5, 3, 4.5"), (False, "f32[4]\t0, 0, 0, 0")])
def test_the_index_page_runs_the_bundle_and_keeps_names_as_text(page, examples, output):
    export_pick(page.folder, name := "<b id=bold>\"é'</b></script>", examples=examples)
    script = """
        const frame = document.body.appendChild(Object.assign(document.createElement("iframe"), { src: url }));
        const status = () => frame.contentDocument.getElementById("status")?.textContent ?? "Loading";
        while (status().startsWith("Loading")) await new Promise((resolve) => setTimeout(resolve, 50));
        const found = [frame.contentDocument.body.innerText, frame.contentDocument.querySelectorAll("b").length];
        frame.remove();
        return found;"""
    text, bold_elements = page(script)
    assert f"Input {name}" in text
    assert output in text
    assert bold_elements == 0


def test_a_bundle_of_the_first_format_still_runs(page):
    """The folder is an export of `pick` as it was first released. Add one for each new version, and edit none."""
    shutil.copytree(Path(__file__).with_name("version1"), page.folder)
    shutil.copy(Path(kp.__file__).parent / "bundles/static/kernelpy.js", page.folder)
    assert page.run(where=[5, 0, 1, 2])["out"].tolist() == [7.5, 0, 1.5, 3]
    assert page.get("total") == 4
    with pytest.raises(PageError, match="index 6 is out of range"):
        page.run(where=[6, 0, 1, 2])


@kp.kernel
def deal(source, low, high, flags):
    i = kp.global_id()
    low[i], high[i], flags[i] = source[i] + 1, source[i] * 2, source[i] > 0
    if i == 0:
        print("first", source[i], kp.f16(0.5) * kp.f16(source[i]), flags[i])


def test_views_of_one_allocation_narrow_types_and_printing(page):
    whole, flags = kp.asarray(np.arange(15, dtype=np.int8)), kp.zeros(5, kp.bool)
    source, low, high = whole[13::-3], whole[::3], whole[2::3]
    with kp.capture(for_export=True) as graph:
        deal[5](source, low, high, flags)
    outputs = {"whole": whole, "flags": flags, "nothing": whole[:0]}
    kp.export(graph, to=page.folder, inputs={"source": source}, outputs=outputs, state={"high": high[1:3]})
    given, expected = np.array([-3, 0, 5, 7, -9], np.int8), np.empty(15, np.int8)
    expected[13::-3], expected[::3], expected[2::3] = given, given + 1, given * 2
    page("globalThis.printed = []; console.log = (text) => printed.push(text)")
    found = page.run(source=given)
    assert page("return printed") == ["first -3 -1.5 False"]
    assert (found["whole"].tolist(), found["flags"].tolist()) == (expected.tolist(), (given > 0).tolist())
    assert found["nothing"].shape == (0,)
    page("await bundle.set('high', [100, -100])")
    assert page.get("high").tolist() == [100, -100]


@kp.kernel
def ends(large, out):
    large[0], large[-1] = 1, 2
    out[0] = large[0] + 10 * large[len(large) - 1]


def test_an_array_larger_than_a_binding(page):
    with kp.capture(for_export=True) as graph:
        large, out = kp.empty(2**25 + 5, kp.i32), kp.empty(1, kp.i32)
        ends[1](large, out)
    kp.export(graph, to=page.folder, outputs={"out": out, "last": large[-2:]})
    assert {name: x.tolist() for name, x in page.run().items()} == {"out": [21], "last": [0, 2]}
    page("bundle.destroy()")


def halve_until_small(x, rounds):
    i, count = kp.local_id(), 0
    while kp.group_max(x[i]) > 1:
        x[i] /= 2
        count += 1
    rounds[i] = count


@pytest.mark.parametrize("checked", [True, False])
def test_a_barrier_under_a_condition_from_memory(page, checked):
    x, rounds = kp.zeros(4), kp.zeros(4, kp.i32)
    with kp.capture(for_export=True) as graph:
        kp.kernel(halve_until_small, workgroup=4, checked=checked)[4](x, rounds)
    kp.export(graph, to=page.folder, inputs={"x": x}, outputs={"rounds": rounds})
    assert page.run(x=[1, 30, 2, 0])["rounds"].tolist() == [5] * 4


def test_the_tint_option_notices_what_chromium_refuses(browser):
    text = (
        "@compute @workgroup_size(2) fn f(@builtin(local_invocation_index) i: u32) { if (%s) { workgroupBarrier(); } }"
    )
    accepted, refused = tint.complaints(browser, [text % "true", text % "i == 0"])
    assert accepted is None
    assert "uniform control flow" in refused


def test_the_declarations_name_what_the_module_has(page):
    export_pick(page.folder)
    exports, members = page(
        """const methods = Object.getOwnPropertyNames(Object.getPrototypeOf(bundle));
        return [Object.keys(await import(url + 'kernelpy.js')), [...Object.keys(bundle), ...methods]];"""
    )
    text = (page.folder / "kernelpy.d.ts").read_text()
    interface = re.search(r"^export interface Bundle \{(.*?)^\}", text, re.S | re.M)[1]
    assert set(re.findall(r"^export (?:class|function) (\w+)", text, re.M)) == set(exports)
    assert set(re.findall(r"^  (?:readonly )?(\w+)", interface, re.M)) == set(members) - {"constructor"}


def test_a_bundle_without_examples_runs_on_views_of_private_arrays(page):
    rows, given = (kp.asarray(np.arange(1, 25, dtype=np.float32).reshape(4, 6) * scale) for scale in (1, 100))
    with kp.capture(for_export=True) as graph:
        out = kp.lib.map(lambda a, b, c: a + b + c, rows[::-1, 1], given[:, 0], given[:, 5], dtype=kp.f32)
    kp.export(graph, to=page.folder, inputs={"x": given[:, 0]}, outputs={"out": out})
    assert page("return bundle.examples()") is None
    assert page.run(x=[1, 2, 3, 4])["out"].tolist() == [621, 1216, 1811, 2406]
