"""The DLRM step under the timer of TorchRec's benchmarks. Each rank runs this file."""

import torch.distributed as dist
from by_hand import by_hand
from torchrec.distributed.benchmark.base import benchmark_func

STEPS = 10
"""In each of its five iterations, as its runner has by default."""

dist.init_process_group("gloo")
step = by_hand(pipelined=False)


def iteration(_):
    for _ in range(STEPS):
        step()


result = benchmark_func("dlrm", dist.get_rank(), 2, iteration, [], [], {}, 0, 5, "", "cpu")
print("milliseconds", float(result.runtime_percentile(50, device="cpu")) / STEPS)
dist.destroy_process_group()
