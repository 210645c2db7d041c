"""The coordinator: its state machine, and the services that drive and show it."""
