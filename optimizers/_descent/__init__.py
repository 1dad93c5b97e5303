"""Steps from gradients alone, whitened by Kronecker factors."""
