"""The agent on real sockets, clocks and disks."""
