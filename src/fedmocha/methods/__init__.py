"""The ways of training. Each folder has a coordinator's half and a device's half."""
