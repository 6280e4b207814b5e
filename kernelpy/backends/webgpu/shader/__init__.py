"""Lowers a kernel to what WGSL and SPIR-V have in common, so that each emitter only spells it."""
