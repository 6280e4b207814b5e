"""Writes the public names and signatures, the command lines' flags and the environment variables to a file.

`make api` rewrites `api.txt` with it. Annotations are left out: they may be refined without breaking a program.
"""

import ast
import contextlib
import importlib.machinery
import inspect
import io
import re
import runpy
import sys
import textwrap
from pathlib import Path
from types import FunctionType, SimpleNamespace
from unittest import mock

ROOT = Path(__file__).parents[2]
MODULES = """
    kernelpy kernelpy.interop kernelpy.lib kernelpy.random kernelpy.testing kernelpy.tile
    tensor tensor.distributed tensor.nn tensor.optim tensor.random
""".split()
COMMANDS = ["kernelpy", "kernelpy.testing.programs"]
OPTIONAL = ["jax", "mpi4py", "torch"]

# Only the library makes these, so their constructors are not public.
NOT_CONSTRUCTED = """
    Array Backward CompileError Const DType Device Graph Kernel Matrix NothingCompared Optimizer ParityError Profile
    QuantizedTensor RawKernel Tensor Timing TunedKernel Vector
""".split()
# Special methods that a program calls with arguments of its own, and those that only say how a class is built.
PROTOCOLS = "array array_namespace call dlpack kernelpy_array".split()
PLUMBING = """
    annotate_func copy deepcopy delattr getnewargs hash init new post_init reduce reduce_ex replace
    repr setattr setstate
""".split()


def parameters(function, skip=0):
    signature = inspect.signature(function)
    bare = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
    return str(inspect.Signature(bare[skip:]))


def is_ours(thing):
    return thing.__module__.startswith(("kernelpy", "tensor"))


def instance_attributes(cls):
    yield from inspect.get_annotations(cls)
    for function in filter(inspect.isfunction, vars(cls).values()):
        if function.__name__ == "__init__" and function.__code__.co_filename.endswith(".py"):
            for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function)))):
                is_store = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
                if is_store and ast.unparse(node.value) == "self":
                    yield node.attr


def describe_member(cls, name):
    member = inspect.getattr_static(cls, name, None)
    if isinstance(member, classmethod | staticmethod):
        return name + parameters(getattr(cls, name))
    if inspect.isfunction(member):
        return name + parameters(member, skip=1)
    return name + " (settable)" * (isinstance(member, property) and member.fset is not None)


def describe_class(name, cls, public):
    bases = [base for base in cls.__mro__[1:-1] if base in public or base.__module__ == "builtins"]
    ours_above = list(filter(is_ours, bases[0].__mro__ if bases else ()))
    own = [base for base in cls.__mro__ if is_ours(base) and base not in ours_above]
    constructor = cls.__init__ if inspect.isfunction(cls.__init__) else cls.__new__
    is_constructed = cls in public and name not in NOT_CONSTRUCTED and inspect.isfunction(constructor)
    heading = f"class {name}{parameters(constructor, skip=1) if is_constructed else ''}"
    yield heading + (f": {bases[0].__name__}" if bases else "")
    members = {member for base in own for member in (*vars(base), *instance_attributes(base))}
    operators = []
    for member in sorted(members):
        is_method = isinstance(inspect.getattr_static(cls, member, None), property | FunctionType)
        special = member.strip("_") if is_method and member.endswith("__") else None
        is_new = is_method or not any(member in (*vars(base), *instance_attributes(base)) for base in ours_above)
        if special in PROTOCOLS or (is_new and not member.startswith("_")):
            yield f"    .{describe_member(cls, member)}"
        elif special and special not in PLUMBING:
            operators.append(special)
    if operators:
        yield textwrap.fill(" ".join(operators), 120, initial_indent="    special: ", subsequent_indent=" " * 13)


def describe_module(module, public):
    for name in sorted(module.__all__):
        value = getattr(module, name)
        if inspect.isclass(value):
            yield from describe_class(name, value, public)
        elif inspect.isroutine(value):
            yield name + parameters(value)
        else:
            yield name


def describe_results(public):
    """Objects whose members are public, though their classes have no public name."""
    kp, T = map(importlib.import_module, ["kernelpy", "tensor"])
    with kp.profile(quiet=True) as profile:
        kp.zeros(1, device="reference")
    results = {
        "Profile.events[0]": profile.events[0],
        "Module.load_state_dict(...)": T.nn.Module().load_state_dict({}),
        "tensor.jit(f)": T.jit(len),
    }
    for name, result in results.items():
        yield name
        yield from list(describe_class(name, type(result), public))[1:]


def command_flags(module):
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        with mock.patch("sys.argv", [module, "--help"]):
            runpy.run_module(module, run_name="__main__")
    usage = " ".join(text.getvalue().partition("\n\n")[0].split())  # where it wraps differs between Pythons
    return re.findall(r"\[(--[^\]]+)\]", usage)


def plugin_flags():
    flags = []
    group = SimpleNamespace(addoption=lambda flag, metavar, **_: flags.append(f"{flag} {metavar}"))
    parser = SimpleNamespace(getgroup=lambda name: group)
    importlib.import_module("pytest_kernelpy").pytest_addoption(parser, mock.MagicMock())
    return flags


def environment_variables():
    sources = [path.read_text("utf-8") for package in ("kernelpy", "tensor") for path in (ROOT / package).rglob("*.py")]
    return sorted(set(re.findall(r"""(?<=["'])KERNELPY_\w+(?=["'])""", "".join(sources))))


class StandIns:
    """Imports each optional package as a mock, so that the listing is the same with them and without."""

    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] in OPTIONAL:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        one_rank = mock.MagicMock(Intracomm=object, COMM_WORLD=SimpleNamespace(size=1))
        return mock.MagicMock(__path__=[], __spec__=spec, MPI=one_rank)

    def exec_module(self, module):
        pass


def sections():
    modules = [importlib.import_module(name) for name in MODULES]
    public = {value for module in modules for name in module.__all__ if inspect.isclass(value := getattr(module, name))}
    for module in modules:
        yield module.__name__, describe_module(module, public)
    yield "results", describe_results(public)
    for command in COMMANDS:
        yield f"python -m {command}", command_flags(command)
    yield "pytest", plugin_flags()
    yield "environment", environment_variables()


if __name__ == "__main__":
    sys.meta_path.insert(0, StandIns())
    listing = "\n".join("\n".join([f"[{title}]", *lines, ""]) for title, lines in sections())
    Path(sys.argv[1]).write_text(listing, "utf-8")
