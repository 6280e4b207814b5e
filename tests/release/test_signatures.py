"""Each call that the manual's prose shows must fit the code."""

import ast
import inspect
import re
from contextlib import suppress
from functools import reduce

import pytest

import kernelpy as kp
import kernelpy.testing
import tensor as T
from tests.release.pages import MANUAL, README, prose

EVERYWHERE = dict(kp=kp, T=T, lib=kp.lib, tile=kp.tile, nn=T.nn, kernel=kp.kernel, k=kp.Kernel)
EVERYWHERE |= dict(check_parity=kp.testing.check_parity, fuzz=kp.testing.fuzz)
# What a page means by a name that stands for an object, and where it takes its bare names from.
OBJECTS = {
    "devices": {"x": kp.Array},
    "quantized": {"w": T.QuantizedTensor},
    "tensors": {"x": T.Tensor, "y": T.Tensor},
    "tuning": {"p": kp.Profile},
}
OWNERS = {
    "devices": [kp.Device],
    "distributed": ["tensor.distributed"],
    "library": [kp.lib],
    "nn": [T.nn, T.random, T.nn.Module, T.random.Generator],
    "testing": [kp.testing],
}
PYTORCH_TABLE = re.compile(r"^\| PyTorch \|.*\n(\|.*\n)+", re.MULTILINE)


def calls(text):
    """Each with whether it heads a table's row. A bare `*` becomes `*_`, and `dtype=` becomes `dtype=...`."""
    for line in PYTORCH_TABLE.sub(lambda table: re.sub(r"(?m)^\|[^|]*", "| ", table[0]), text).splitlines():
        end_of_first_cell = line.find(" | ") if line.startswith("| ") else 0
        for span in re.finditer(r"`(?:with |@|\.)?([^`]+?):?`", line):
            with suppress(SyntaxError):
                match ast.parse(re.sub(r"=(?=[,)])", "=...", span[1]).replace("*, ", "*_, "), mode="eval").body:
                    case ast.Call(func) as call if "(" not in ast.unparse(func) and (call.args or call.keywords):
                        yield span[1], call, span.end() <= end_of_first_cell


def signature_of(call, page, heads_row):
    """None for a function that is not ours."""
    if isinstance(call.func, ast.Subscript):  # a launch
        return None
    first, *rest = ast.unparse(call.func).split(".")
    if found := (EVERYWHERE | OBJECTS.get(page, {})).get(first):
        function = reduce(getattr, rest, found)
    else:
        owners = [] if rest else [pytest.importorskip(it) if type(it) is str else it for it in OWNERS.get(page, ())]
        function = next((getattr(owner, first) for owner in owners if hasattr(owner, first)), None)
        assert function or not (heads_row and owners), "there is no such function"
    if function is None or function is kp.Kernel or isinstance(function, kp.DType | property):
        return None
    parameters = list(inspect.signature(function).parameters.values())
    if found is T.Tensor:  # some of its methods are ops, whose first parameter is not called `self`
        return inspect.Signature(parameters[1:])
    return inspect.Signature([each for each in parameters if each.name != "self"])


def value_of(node):
    try:
        return eval(ast.unparse(node), dict(EVERYWHERE))
    except NameError:  # it stands for any value
        return ...


def check(call, signature, heads_row):
    """Any call must bind. One that shows defaults is a signature, so its names, order and defaults must be right."""
    shown, parameters = [ast.unparse(each) for each in call.args], signature.parameters
    names = [each for each in shown if each != "..." and not each.startswith("*")]
    keywords = {each.arg: value_of(each.value) for each in call.keywords if each.arg}
    is_partial = len(names) + shown.count("*_") < len(shown)
    (signature.bind_partial if is_partial else signature.bind)(*names, **keywords)

    positional = [each for each in parameters.values() if each.kind <= each.POSITIONAL_OR_KEYWORD]
    defaults = {name: parameters[name].default for name in keywords if name in parameters and keywords[name] is not ...}
    if heads_row and names and all(map(str.isidentifier, names)):
        assert defaults == {name: keywords[name] for name in defaults}, f"the defaults are {defaults}"
    is_signature = any(keywords[name] == default for name, default in defaults.items())
    if is_signature and len(names) == len(shown):  # with no star, the keywords are shown as positional too
        names += keywords
        assert len(names) <= len(positional), f"{names[-1]} is keyword-only"
    for name, parameter in zip(names, positional, strict=False):
        if parameter.kind is not parameter.POSITIONAL_ONLY and (is_signature or name in parameters):
            assert name == parameter.name, f"{parameter.name} has the place of {name}"


def faults_in(text, page):
    for code, call, heads_row in calls(text):
        try:
            if signature := signature_of(call, page, heads_row):
                check(call, signature, heads_row)
        except (AssertionError, AttributeError, TypeError) as error:
            yield f"{code}: {str(error).splitlines()[0]}"


@pytest.mark.parametrize("page", [README, *MANUAL], ids=lambda page: page.stem)
def test_the_manual(page):
    assert list(faults_in(prose(page), page.stem)) == []


@pytest.mark.parametrize(
    ("line", "fault"),
    [
        ("| `output(dtype, shape, layout=None)` | |", "fill has the place of layout"),
        ("| `output(dtype, shape, fill=0)` | |", "the defaults are"),
        ("| `outputs(dtype, shape)` | |", "no such function"),
        ("Call `output(shape, dtype)`.", "dtype has the place of shape"),
        ("Call `output(dtype, shape, order='C')`.", "unexpected keyword"),
        ("Call `kp.zeroes(3)`.", "no attribute"),
    ],
)
def test_a_wrong_one_is_found(line, fault):
    (found,) = faults_in(line, "testing")
    assert fault in found
