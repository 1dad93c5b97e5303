"""Forms of an operator that can be kept, solved with and sampled from."""
