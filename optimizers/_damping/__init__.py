"""Damping rules: how λ starts, and how it follows the quality of the steps."""
