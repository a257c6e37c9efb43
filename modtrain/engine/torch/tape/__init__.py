"""A step on the CPU, recorded once and replayed: what a CUDA graph is to a GPU."""
