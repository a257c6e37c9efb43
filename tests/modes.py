"""How a module's last pass ran."""


def modes(module):
    """The `ExecutionMode` on each device. `module.execution_mode` tells of the first alone."""
    others = module._exec_group.execs[1:]
    return [module.execution_mode, *(executor.execution_mode for executor in others)]
