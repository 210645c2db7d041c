"""The `fedmocha` command."""
