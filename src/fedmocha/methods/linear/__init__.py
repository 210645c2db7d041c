"""What every method that trains linear models has: sending, scoring and keeping weights."""
