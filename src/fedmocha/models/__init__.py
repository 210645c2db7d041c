"""Trained models, linear and of trees, and the checks on the rows that they are given."""
