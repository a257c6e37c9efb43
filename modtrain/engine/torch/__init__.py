"""The engines on PyTorch: `symbol` and `nn`. Their executors share the `runners`."""
