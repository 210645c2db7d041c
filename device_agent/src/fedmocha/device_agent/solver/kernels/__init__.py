"""The solver's compiled loops. Python calls only those of `entries`."""
