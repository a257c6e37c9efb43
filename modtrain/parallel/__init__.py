"""Data parallelism: one model on many devices and processes. Scatter, gather, reduce, update."""
