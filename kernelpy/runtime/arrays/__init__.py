"""Device arrays, and how they pass to and from other libraries without a copy.

An `Array` is a storage, the address of its first element, and a descriptor that has its dtype, shape and strides.
`views` does the arithmetic of strides. `foreign`, `dlpack` and `wgpu_buffers` wrap memory that is not ours.
"""
