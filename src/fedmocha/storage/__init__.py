"""Versioned, atomically replaced files."""
