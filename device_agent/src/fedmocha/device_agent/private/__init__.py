"""A device with a privacy budget, which it enforces whatever the coordinator asks."""
