"""A step on the CPU, traced once and replayed: what a CUDA graph is to a GPU."""
