"""Fits on a fixed batch."""
