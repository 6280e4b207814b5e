"""The definitions of the ops that hardware lacks, from `//` to `erf`, written once in the kernel language.

`library.definition` takes an op and its types, and returns a routine in the IR, which `passes.expand` inlines. A
definition uses only simpler ops, and nothing that can fail a check.
"""
