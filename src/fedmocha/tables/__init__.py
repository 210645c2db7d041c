"""Readers of the files that users bring."""

from fedmocha.tables.declarations import Columns, read_columns

__all__ = ["Columns", "read_columns"]
