"""What an operator sees of a run: the status service, the live page, metrics and the report."""
