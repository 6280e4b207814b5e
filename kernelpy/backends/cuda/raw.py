"""Surrounds hand-written CUDA with its constants, and with a check of its parameters."""

from __future__ import annotations

from kernelpy.backends.raw import Constant, RawParameter, RawSource
from kernelpy.ir.types import DType

_TYPES = {
    "bool": "bool",
    "i8": "signed char",
    "i16": "short",
    "i32": "int",
    "i64": "long long",
    "u8": "unsigned char",
    "u16": "unsigned short",
    "u32": "unsigned int",
    "u64": "unsigned long long",
    "f8e4m3": "unsigned char",  # NVRTC has no built-in type for any narrow float
    "f8e5m2": "unsigned char",
    "f16": "unsigned short",
    "bf16": "unsigned short",
    "f32": "float",
    "f64": "double",
}


def source(raw: RawSource) -> str:
    parameters = ", ".join(map(_parameter, raw.parameters))
    return "\n".join(
        [
            *(_definition(name, value) for name, value in raw.constants.items()),
            f'#line 1 "{raw.name}.cu"',
            raw.text,
            f'#line 1 "the declaration of {raw.name}"',
            "template <class A, class B> constexpr bool kp_same = false;",
            "template <class A> constexpr bool kp_same<A, A> = true;",
            f"using kp_Declared = void({parameters});",
            f'static_assert(kp_same<decltype({raw.entry}), kp_Declared>, "{raw.entry} must take ({parameters})");',
        ]
    )


def _parameter(parameter: RawParameter) -> str:
    type = _TYPES[parameter.dtype.name]
    if parameter.ndim is not None:
        type = f"{type}*" if parameter.is_written else f"const {type}*"
    return f"{type} /* {parameter.name} */"  # the name may be a keyword of C++


def _definition(name: str, value: Constant) -> str:
    if isinstance(value, DType):
        return f"using {name} = {_TYPES[value.name]};"
    return f"constexpr auto {name} = {repr(value).lower()};"
