"""Conjugate gradient, inverses, eigenpairs and estimates."""
