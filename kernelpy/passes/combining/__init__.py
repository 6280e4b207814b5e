"""Has a GPU combine atomic updates before they reach global memory, where those to one address queue.

This is sound for an array that the kernel never reads, and whose updates commute. They are combined in a thread's
registers and across its warp (`warps`), and then in a workgroup's copy of the array, if that is small (`tables`).
"""
