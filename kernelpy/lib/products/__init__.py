"""Matrix products and attention, on batches of matrices with any strides.

`matmul.py` picks a main loop from `gemm.py`, `gemv.py` or `quantized_matmul.py`. `matmul_kernels.py` wraps it in a
kernel, with batching, split-K and the epilogue. `flash.py` and `flash_gradients.py` are attention with no options.
"""
