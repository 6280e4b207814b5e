"""Times launches, and chooses a kernel's settings by those times.

`timing` and `profiler` read a device's clock. `autotune` takes a kernel and candidate settings, and gives a kernel that
uses the fastest: at the first call of each kind, `search` runs every candidate on `scratch` copies of the arguments.
"""
