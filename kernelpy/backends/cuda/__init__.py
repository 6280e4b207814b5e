"""The CUDA backend: CUDA C, compiled by NVRTC and launched through CuPy."""
