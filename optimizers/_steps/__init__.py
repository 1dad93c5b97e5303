"""Step rules: how a step is chosen from the local model."""
