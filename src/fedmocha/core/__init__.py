"""The mathematics and the vocabulary that every other package shares. No I/O."""
