"""One folder for each kind of device, and here what they share.

A backend's emitter turns optimised IR into source, and needs no hardware. Its device compiles that to an `Executable`,
a function of an argument block and a grid, and owns the memory. `device.py` says all that the runtime asks of it.
"""
