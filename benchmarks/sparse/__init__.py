"""Sparse least squares, raced against GTSAM, Ceres and SciPy."""
