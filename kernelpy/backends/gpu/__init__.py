"""What the CUDA and WebGPU backends share.

`printer` turns a lowered program into C-like text, and `log` is the buffer through which a kernel reports to the host.
"""
