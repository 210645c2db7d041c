"""The paper's experiments, run in the simulator."""
