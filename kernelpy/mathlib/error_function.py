"""The error function and its complement."""

from __future__ import annotations

import math

from kernelpy.ir.types import f32, f64
from kernelpy.lang.intrinsics.maths import fma, where
from kernelpy.mathlib.double_word import two_product
from kernelpy.mathlib.exponential import exp_of_pair, moderate_expm1
from kernelpy.mathlib.polynomials import horner
from kernelpy.mathlib.primitives import Num, fence

_ERF_IS_ONE = {f32: 4, f64: 6}
_ERFC_IS_ZERO = {f32: 10.5, f64: 27.5}
_PIVOT = {f32: 2, f64: 4}  # t = x / (x + pivot) maps the half line to [0, 1)

# erf(x) / x in terms of x**2, for abs(x) <= 1
_ERF = {
    f32: (1.1283791, -0.37612218, 0.11278967, -0.026661271, 0.0048237476, -0.00048178923, -2.6529167e-05),
    f64: (1.1283791670955126, -0.37612638903183343, 0.1128379167093693, -0.02686617064195088, 0.005223977596614195,
          -0.0008548325475884926, 0.00012055280105242943, -1.4924455489431291e-05, 1.644398931975713e-06,
          -1.6182459898231237e-07, 1.3608730776589975e-08, -7.59035134374415e-10),
}  # fmt: skip

# log(erfc(x)) in terms of x - 1, for x from 1 to _ERF_IS_ONE, weighted by erfc(x)
_LOG_ERFC = {
    f32: (-1.8496056, -2.6389627, -0.8431724, -0.041262172, 0.009452465, -0.0014807147, 8.994088e-05),
    f64: (-1.8496055099332482, -2.638967514234783, -0.8431072563591658, -0.04156109802893089, 0.010033825212210683,
          -0.0019779013913949466, 0.00023731705181561153, 2.6294824640530848e-05, -2.7196361775616207e-05,
          9.668075188028209e-06, -2.128869002111473e-06, 2.0270530359645167e-07, 5.907205152384761e-08,
          -3.377705494684137e-08, 8.617226410370345e-09, -1.335783293214519e-09, 1.210073609598542e-10,
          -4.9412081402570344e-12),
}  # fmt: skip

# ((1 + 2 * x) * exp(x**2) * erfc(x) - 1) / t in terms of 2 * t - 1, for x from 0 to _ERFC_IS_ZERO
_SCALED_ERFC = {
    f32: (0.5539568, -0.7394846, 0.40742147, -0.07931225, -0.02909457, 0.012979044, 0.0042790016, -0.0016580613,
          -0.00079556875),
    f64: (0.465990237251105, -0.7452324709322304, 0.7759917751374722, -0.639797666628022, 0.4377195345553339,
          -0.25025386456115806, 0.11759313293767185, -0.04325810181970626, 0.010862633705140692, -0.0007986941450789577,
          -0.0007168525499219611, 0.0003183413308835206, -1.709684645417465e-05, -3.170895323870642e-05,
          9.259516418419216e-06, 2.1753886920859154e-06, -1.5731060113165874e-06, -9.643009188486773e-08,
          2.223850297843254e-07, 7.998215092275371e-09, -2.3725069681312315e-08, -3.605490168243993e-09),
}  # fmt: skip


def erf(x: Num) -> Num:
    size = _size_up_to(x, _ERF_IS_ONE[x.dtype])
    near = size * horner(size * size, _ERF)
    far = -moderate_expm1(horner(fence(size - 1), _LOG_ERFC))
    return math.copysign(where(size < 1, near, far), x)


def erfc(x: Num) -> Num:
    size = _size_up_to(x, _ERFC_IS_ZERO[x.dtype])
    gaussian = exp_of_pair(two_product(size, -size))
    t = size / (size + _PIVOT[x.dtype])
    excess = t * horner(fence(fma(t, 2, -1)), _SCALED_ERFC)
    tail = fma(gaussian, excess, gaussian) / fma(size, 2, 1)
    return where(x < 0, 2 - tail, tail)


def _size_up_to(x: Num, limit: float) -> Num:
    return where(abs(x) > limit, limit, abs(x))
