"""One of two processes that train together: `python -m tests.devices.worker ADDRESS RANK FILE`."""

import functools
import sys

import jax
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from curvature.preconditioners import Kronecker
from tests import parallel


def main(address, rank, path):
    jax.distributed.initialize(
        address,
        num_processes=2,
        process_id=rank,
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )
    assert (jax.local_device_count(), jax.device_count()) == (1, 2)
    mesh = jax.make_mesh((2,), ("data",))
    # Each process holds only its own half of the examples, and only the second meets the NaN.
    mine = jax.tree.map(lambda leaf: np.split(leaf, 2)[rank], parallel.training_batches())
    batches = jax.make_array_from_process_local_data(NamedSharding(mesh, P("data")), mine)
    params = jax.make_array_from_process_local_data(
        NamedSharding(mesh, P()), parallel.make_params()
    )
    train = functools.partial(parallel.train, preconditioner=Kronecker(), weight_decay=1e-3)
    with jax.set_mesh(mesh):
        results = jax.jit(train)(params, batches)
    np.savez(path, *(leaf.addressable_data(0) for leaf in jax.tree.leaves(results)))
    jax.distributed.shutdown()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), sys.argv[3])
