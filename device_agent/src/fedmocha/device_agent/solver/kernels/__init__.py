"""The solver's compiled loops. Python calls only those of `entries` and `groups`."""

# Importing a module declares its kernels, and `jit.warm_up` compiles all that are declared.
from fedmocha.device_agent.solver.kernels import entries, groups

__all__ = ["entries", "groups"]
