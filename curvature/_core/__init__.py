"""A problem, its split over micro-batches and devices, and its one linearization."""
