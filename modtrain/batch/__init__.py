"""A batch, whatever its iterator made of it: reading it, and splitting it over the devices."""
