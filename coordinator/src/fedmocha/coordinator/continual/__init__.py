"""A fleet whose rows keep coming: pulling them, scoring on them, and retraining."""
