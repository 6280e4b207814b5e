"""Takes a program from `passes.lower`, and returns a `Shader` that uses only what WGSL and SPIR-V have in common.

`shader_ir` states what that is, and `lowering` lists the passes. Each emitter then only translates op by op.
"""
