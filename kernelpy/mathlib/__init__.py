"""The definitions of the ops that hardware lacks, written once in the kernel language.

A definition uses only simpler ops, and nothing that can fail a check.
"""
