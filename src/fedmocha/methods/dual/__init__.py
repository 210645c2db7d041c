"""MOCHA and its relatives: devices improve their dual variables, and send Δv."""
