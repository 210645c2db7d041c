"""A device's table, and knowing a row again in a later version of it."""
