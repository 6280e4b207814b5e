"""A kernel's text is found wherever Python keeps it."""

import ast
import importlib.util
import linecache
import sys
import zipfile

import pytest

import kernelpy as kp
from tests.support.running import output_of, run_python, start_python
from tests.support.values import assert_same, ints

MODULE = """
import kernelpy as kp

def step():
    return 1

@kp.kernel
def bump(x):
    x[kp.global_id()] += step()
"""
SCRIPT = f"""{MODULE}
x = kp.zeros(1, kp.i32, "reference")
try:
    bump[1](x)
    print(x.numpy()[0])
except kp.CompileError as error:
    print(error)
"""


def bumped(kernel):
    x = ints(10)
    kernel[1](x, device="reference")
    return x[0]


def load(path):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def test_python_dash_c():
    assert run_python(SCRIPT, "an", "argument") == "1"


def test_a_script_on_standard_input_names_the_hint():
    printed = output_of(start_python("-"), stdin=SCRIPT)
    assert "kp.kernel_from_source(text)" in printed


def test_code_from_exec_names_the_hint():
    scope = {}
    exec(MODULE, scope)
    with pytest.raises(kp.CompileError, match=r"kp\.kernel_from_source\(text\)"):
        bumped(scope["bump"])


def test_notebook_cells(monkeypatch):
    """IPython and Jupyter put each cell in `linecache`, under a name that is no file."""
    scope = {}

    def run_cell(name, text):
        monkeypatch.setitem(linecache.cache, name, (len(text), None, text.splitlines(keepends=True), name))
        for statement in ast.parse(text).body:  # one at a time, which changes the bytecode of calls
            exec(compile(ast.Module([statement], []), name, "exec"), scope)

    run_cell("<ipython-input-1-abc>", MODULE)
    assert bumped(scope["bump"]) == 11
    run_cell("/tmp/ipykernel_1/2.py", "def step():\n    return 5\n")
    assert bumped(scope["bump"]) == 15


@pytest.mark.skipif(sys.version_info < (3, 13), reason="the prompt keeps no text")
def test_the_prompt():
    typed = MODULE + "\nx = kp.zeros(1, kp.i32, 'reference'); bump[1](x); print(x.numpy()[0])\n"
    assert output_of(start_python("-i"), stdin=typed) == "1"


def test_ipython_magics(tmp_path):
    pytest.importorskip("IPython")
    cells = [
        f"%%time\n{MODULE}",
        "x = kp.zeros(1, kp.i32, 'reference'); bump[1](x)",
        "%%capture\n%%time\n\n%pwd\ndef step():\n    return 10",
        "%%time\nbump[1](x)\nx",
        "%time up, down = (lambda n: n + 100),            (lambda n: n - 100)",
        "%time later = (lambda n: n - 100), (lambda n: n + 100)",
        "%%prun -q\n@kp.kernel\ndef twice(x):\n    x[0] = up(up(x[0]))\ntwice[1](x)",
        "print(x.numpy()[0])",
    ]
    script = """
        import sys
        from IPython import InteractiveShell

        for cell in sys.argv[1:]:
            InteractiveShell.instance().run_cell(cell, store_history=True).raise_error()
    """
    assert run_python(script, *cells, IPYTHONDIR=tmp_path).split()[-1] == "211"


def test_a_module_in_a_zip_file(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "bundle.zip", "w") as bundle:
        bundle.writestr("zipped_kernels.py", MODULE)
    monkeypatch.syspath_prepend(tmp_path / "bundle.zip")
    assert bumped(importlib.import_module("zipped_kernels").bump) == 11
    del sys.modules["zipped_kernels"]


def test_editing_a_file_does_not_change_a_kernel_that_is_loaded(tmp_path):
    path = tmp_path / "edited.py"
    path.write_text(MODULE.replace("step()\n", "1\n"))
    module = load(path)
    path.write_text(MODULE.replace("step()\n", "200\n"))
    linecache.checkcache()
    assert bumped(module.bump) == 11
    assert bumped(load(path).bump) == 210


@pytest.mark.parametrize(
    "edit",
    [
        ("+= 1", "+= 20"),
        ("+= 1", "-= 1 "),
        ("return n", "return -n"),
        ("if n", "if not n"),
        ("    n *=", "n *="),
        ("def", "\ndef"),
        ("min(n, 4), 3)", "min(n, 4, 3))"),
        ("a_min=0, a_max=9", "a_max=0, a_min=9"),
    ],
    ids=["constant", "operator", "sign", "condition", "indentation", "moved", "brackets", "keywords"],
)
def test_a_helper_whose_file_has_changed_is_refused_and_not_misread(tmp_path, edit):
    path = tmp_path / "helpers.py"
    text = "def helper(n):\n    if n:\n        n += 1\n        n *= 2\n"
    text += "    n = max(min(n, 4), 3) + clip(n, a_min=0, a_max=9)\n    return n\nfrom numpy import clip\n"
    path.write_text(text)
    helper = load(path).helper
    path.write_text(text.replace(*edit))

    @kp.kernel
    def k(x):
        x[0] = helper(x[0])

    with pytest.raises(kp.CompileError, match="changed since it was imported"):
        bumped(k)


def test_odd_layouts_of_text(tmp_path):
    path = tmp_path / "odd.py"
    text = "# coding: latin-1\nimport kernelpy as kp\n\f\n"
    text += 'if True:\n\t@kp.kernel(\n\t)\n\tdef bump(x):\n\t\t"""é\nmargin"""\n'
    path.write_bytes(f"{text}# a comment at the margin\n\t\tx[0] += \\\n1".replace("\n", "\r\n").encode("latin-1"))
    assert bumped(load(path).bump) == 11


def test_several_lambdas_on_one_line():
    first, second, make = (lambda n: n + 1), (lambda n: n * 2), (lambda a: lambda n: n - a)
    third = make(3)

    @kp.kernel
    def k(x):
        x[0] = third(second(first(x[0])))

    assert bumped(k) == 19


def test_lambdas_that_have_changed_places_on_their_line_are_not_confused(tmp_path):
    path = tmp_path / "swapped.py"
    path.write_text("up, down = (lambda n: n + 1), (lambda n: n - 1)\n")
    up = load(path).up
    path.write_text("down, up = (lambda n: n - 1), (lambda n: n + 1)\n")

    @kp.kernel
    def k(x):
        x[0] = up(x[0])

    assert bumped(k) == 11


def test_kernel_from_source_takes_a_decorated_kernel_or_a_plain_function():
    assert bumped(kp.kernel_from_source(MODULE)) == 11
    plain = """
        def k(x):
            x[kp.local_id()] = math.floor(GAIN) * kp.group_size()
    """
    x = ints(0, 0)
    kp.kernel_from_source(plain, {"GAIN": 3}, workgroup=2)[2](x, device="reference")
    assert_same(x, [6, 6])


def test_kernel_from_source_refuses_text_without_a_function():
    with pytest.raises(ValueError, match="no function"):
        kp.kernel_from_source("x = 1")
