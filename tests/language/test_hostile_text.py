"""A user's names and strings never become code in what is generated."""

import types

import pytest

import kernelpy as kp
from tests.support.values import assert_same, ints

TARGETS = ("llvm", "cuda", "wgsl")
TEXT = "{0} {} }{ {x.__class__} %s %n \"'\\ \\n */ /* // ; ??/\n#error\n@x %y $z \0\r\u2028 θ"


def test_strings_stay_on_the_host_and_come_back_as_written(device, capsys):
    template = """
        def k(x, text: kp.Const):
            print({0!r}, text, (text,), f"{{text}}{{x[0]:*>3}}", sep=text, end=text)
            assert x[0] == 1, f"{{text}} {{x[0]}}"
            assert x[1] == 1, {0!r}
            assert x[2] == len({0!r}) * 0 + 1
    """
    hostile, plain = (kp.kernel_from_source(template.format(text)) for text in (TEXT, "plain"))
    for target in TARGETS:
        assert hostile.source(target, ints(1), TEXT) == plain.source(target, ints(1), "plain")
    hostile[1](ints(1, 1, 1), TEXT, device=device)
    assert capsys.readouterr().out == TEXT.join([TEXT, TEXT, str((TEXT,)), f"{TEXT}**1"]) + TEXT
    for x, expected in (ints(7, 1, 1), f"{TEXT} 7"), (ints(1, 0, 1), TEXT), (ints(1, 1, 0), "{0} {} }{ {x.__class__}"):
        with pytest.raises(AssertionError) as caught:
            hostile[1](x, TEXT, device=device)
        assert expected in str(caught.value).partition("\n  File")[0]


def test_a_brace_cannot_get_into_a_message_as_padding():
    padded = kp.kernel_from_source("def k(x, spec: kp.Const):\n    print(f'{x[0]:{spec}}')")
    with pytest.raises(kp.CompileError, match="braces"):
        padded.source("ir", ints(1), "}>5")


@pytest.mark.parametrize(
    "name", [TEXT, "", "9", "\ud800", "a" * 5000], ids=["text", "empty", "digit", "surrogate", "long"]
)
def test_the_names_of_a_function_and_its_file(device, name):
    text = "def k(x):\n    x[kp.global_id()] += 1"
    function = kp.kernel_from_source(text).python_function
    function.__name__ = function.__qualname__ = name
    function.__code__ = function.__code__.replace(co_filename=TEXT.replace("\0", ""))
    renamed, x = kp.kernel(function), ints(1, 2)
    for target in TARGETS:
        source = renamed.source(target, x)
        assert source.isascii() and "#error" not in source and "??/" not in source
    for _ in range(2):
        renamed[2](x, device=device)
    assert_same(x, [3, 4])
    with pytest.raises(IndexError) as caught:
        renamed[3](x, device=device)
    assert f"in kernel {name}: index 2" in str(caught.value)


def test_long_names_that_differ_only_at_the_end(device):
    a, b = "n" * 2000 + "a", "n" * 2000 + "b"
    x = ints(1, 2)
    kp.kernel_from_source(f"def k({a}):\n    {b} = {a}[0] + 5\n    {a}[1] = {b} * {b}")[1](x, device=device)
    assert_same(x, [1, 36])


def test_parameters_with_the_names_that_the_launcher_uses():
    names = "launch _owner _lengths __owner _default_run run pack a0 k0 otherwise type device grid __builtins__".split()
    kernel = kp.kernel_from_source(f"def k(x, {', '.join(names)}, last=100):\n    x[0] += {' + '.join(names)} + last")
    x = ints(0)
    for _ in range(2):
        kernel[1](x, *range(len(names)))
    assert x[0] == 2 * (sum(range(len(names))) + 100)


@pytest.mark.parametrize(
    "attribute", [TEXT, "fi or 1", "class", "\ufb01"], ids=["text", "expression", "keyword", "ligature"]
)
def test_the_launcher_guards_an_attribute_of_any_name(attribute):
    settings = types.SimpleNamespace(fi=1)
    kernel = kp.kernel_from_source("def k(x):\n    x[0] = getattr(S, NAME)", {"S": settings, "NAME": attribute})
    x, seen = ints(0), []
    for value in 1, 1, 2:
        setattr(settings, attribute, value)
        kernel[1](x)
        seen.append(x[0])
    assert seen == [1, 1, 2]


def test_an_annotation_may_be_a_remark():
    x = ints(0)
    kp.kernel_from_source("def k(x: 'the output, in metres'):\n    x[0] = 1")[1](x)
    assert x[0] == 1
