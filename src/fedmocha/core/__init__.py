"""The options, limits, errors, losses and small tools that every other package shares. No I/O."""
