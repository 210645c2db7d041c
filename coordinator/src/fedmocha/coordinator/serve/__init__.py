"""The coordinator on real sockets, clocks and disks."""
