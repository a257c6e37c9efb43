"""The engine of a `torch.nn.Module`."""
