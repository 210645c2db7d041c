"""Differentially private training. The device's half is `methods.private`."""
