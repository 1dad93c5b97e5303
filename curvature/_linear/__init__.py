"""Solvers of (B + D)x = b, for one curvature matrix B and many diagonals D. One solver a file."""
