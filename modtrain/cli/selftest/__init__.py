"""`modtrain selftest`: the `command`, its `checks`, their `workload`, and their `processes`."""
