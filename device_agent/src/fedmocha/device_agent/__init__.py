"""A device: its state machine, its local solver and its gRPC client."""
