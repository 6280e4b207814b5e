"""The suite's peers in Triton, tuned for Hopper. Each function takes the inputs of a case."""
