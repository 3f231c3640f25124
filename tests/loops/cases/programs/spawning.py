"""A program that starts its own two ranks, on a fixed port."""

import os
import subprocess
import sys

os.environ["OMP_NUM_THREADS"] = "3"

import torch
import torch.distributed as dist


def train(rank):
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": os.environ["FIXED_PORT"]}
    dist.init_process_group("cpu:gloo", rank=rank, world_size=2)
    weight = torch.ones(4, 4, requires_grad=True)
    optimizer = torch.optim.SGD([weight])
    while True:
        (weight @ weight).sum().backward()
        dist.all_reduce(weight.grad)
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    match sys.argv[1]:
        case "spawn" | "fork" as method:
            torch.multiprocessing.start_processes(train, nprocs=2, start_method=method)
        case "first":
            subprocess.Popen([sys.executable, __file__, "second"])
            train(0)
        case "second":
            train(1)
