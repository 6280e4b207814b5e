"""What the CUDA and WebGPU backends share: the printer of their C-like languages, and their log."""
