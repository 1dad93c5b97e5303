"""`check`, which tests what every product and the optimizer assume of a model and a loss.

Nothing else depends on this package. `_run` lists the experiments, each of which has a module.
They work in NumPy on a `_subject`: the user's functions, which `_program` replays in float64.
"""
