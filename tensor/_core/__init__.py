"""What every op stands on: deferred values, their fusion, the tensor, and the tape of gradients."""
