"""A batch, whatever its iterator made of it: reading it, counting its rows, copying it."""
