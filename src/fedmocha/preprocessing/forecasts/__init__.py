"""Forecasting as a transform: from a device's history to rows that any learner can fit."""
