"""Times kernelpy against its peers, in the same run on the same machine: `python -m benchmarks cpu gpu`."""
