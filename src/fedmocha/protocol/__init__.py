"""What a device and the coordinator say to each other, as plain dataclasses."""
