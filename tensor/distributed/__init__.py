"""Data-parallel training over MPI. Every rank imports this, and makes the same calls in the same order."""

from tensor.distributed._ranks import rank, size
from tensor.distributed._training import average_gradients, broadcast_parameters

__all__ = ["average_gradients", "broadcast_parameters", "rank", "size"]
