"""The paper's two mini-batch baselines.

Devices are charged for their batch alone. Scoring every row, which tells how far a baseline has
come, is free.
"""
