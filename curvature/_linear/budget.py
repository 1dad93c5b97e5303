"""How much memory the matrices of a solver may take."""

import jax

# For a device that does not report its memory, as a CPU does not.
_LEAST_BYTES = 2**28
# The rest is left to the model, its activations, and the copies that a factorization makes.
_SHARES = 16


def memory_budget(given: int | None = None) -> int:
    """Return the given bytes, or else a sixteenth of the device's, and at least 256 MiB."""
    limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", 0)
    return max(limit // _SHARES, _LEAST_BYTES) if given is None else given
