"""Each `jax.distributed` process computes only its own part of every global batch.

Run it once for each process: python examples/multi_host.py 127.0.0.1:PORT NUM_PROCESSES PROCESS_ID
"""

import sys

import jax
from jax.sharding import PartitionSpec as P

import jaxsample as js

jax.distributed.initialize(
    sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), coordinator_bind_address=sys.argv[1]
)
mesh = jax.make_mesh((jax.device_count(),), ("data",))
stream = js.streams.Shuffled(0, size=10**9)


@jax.jit
@jax.shard_map(mesh=mesh, in_specs=P(), out_specs=P("data"))
def global_batch(step):
    rank = jax.lax.axis_index("data")
    return stream.batch(step, 4, num_replicas=mesh.size, rank=rank).indices


for step in range(3):
    for shard in global_batch(step).addressable_shards:
        print(f"step {step}:", *shard.data.tolist())
jax.distributed.shutdown()
