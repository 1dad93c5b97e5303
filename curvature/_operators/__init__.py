"""The algebra of operators, and the matrices of a problem."""
