"""Fit one mixture across several processes: torchrun --nproc-per-node 2 examples/distributed_fit.py"""

import datetime

import torch
import torch.distributed as distributed

import pyroem

distributed.init_process_group("gloo", timeout=datetime.timedelta(minutes=2))
rank = distributed.get_rank()

# Each rank holds one shard of the rows. Shards may differ in size and in distribution.
torch.manual_seed(rank)
true_mixture = pyroem.SphericalMixture([0.5, 0.3, 0.2], [[0.0, 0.0], [5.0, 0.0], [0.0, 5.0]], [1.0, 0.5, 2.0])
shard = true_mixture.sample((100_000 * (rank + 1),))

fit = pyroem.fit(shard, 3, group=distributed.group.WORLD, seed=0)
labels = fit.predict(shard)  # every rank has the same fit, and predict needs no communication
if rank == 0:
    print(fit)
distributed.destroy_process_group()
