"""Differentially private training. The device's half is `device_agent.private`."""
