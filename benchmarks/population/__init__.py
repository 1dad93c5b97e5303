"""Problems drawn from a seed, on which defaults are tuned (even seeds) and judged (odd ones)."""
