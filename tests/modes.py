"""How a module's last pass ran."""


def modes(module):
    """The `ExecutionMode` on each device."""
    return [executor.execution_mode for executor in module._exec_group.execs]
