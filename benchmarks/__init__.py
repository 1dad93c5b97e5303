"""Races against other optimizers on the wall clock. Not installed with the library."""
