"""The WebGPU backend: takes an optimised program, prints WGSL, and runs it through wgpu.

`shader` lowers the program to what a shading language can express, and `emitter` prints that.
"""
