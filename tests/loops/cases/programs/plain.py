"""A torchrun script in the usual shape: arguments, DDP, two optimizers, epochs and evaluation."""

import argparse
import contextlib
import logging
import os
import random
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import destroy_process_group, init_process_group
from torch.utils.data import DataLoader, TensorDataset, default_collate, get_worker_info


def parse_arguments():
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=1_000_000)
    parser.add_argument("--batches", type=int, default=200)
    parser.add_argument("--accumulate", type=int, default=1)
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--backend", default="gloo")
    parser.add_argument("--farewell", type=Path)
    return parser.parse_args()


def collate(samples):
    if get_worker_info():  # so that batches arrive in another order in each launch
        time.sleep(random.SystemRandom().choice([0, 0, 0, 0.03]))
    return default_collate(samples)


def train_step(model, optimizers, batches, accumulate):
    for number in range(accumulate):
        (features,) = next(batches)
        with model.no_sync() if number < accumulate - 1 else contextlib.nullcontext():
            loss = model(features).square().mean()
            loss.backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
    return loss


def main():
    args = parse_arguments()
    assert threading.current_thread() is threading.main_thread()
    logging.basicConfig(level=logging.INFO)
    init_process_group(args.backend, rank=int(os.environ["RANK"]))
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 1)))
    first, second = model.module
    optimizers = [torch.optim.Adam(first.parameters()), torch.optim.SGD(second.parameters())]
    data = TensorDataset(torch.ones(4 * args.batches * args.accumulate, 8))
    loader = DataLoader(data, batch_size=4, num_workers=args.workers, collate_fn=collate)
    try:
        for _epoch in range(args.epochs):
            batches = iter(loader)
            for _ in range(args.batches):
                loss = train_step(model, optimizers, batches, args.accumulate)
                assert loss is not None  # in the loop
            with torch.no_grad():
                model(torch.ones(4, 8))
    finally:
        dist.barrier()
        if args.farewell:
            logged = logging.getLogger().isEnabledFor(logging.INFO)
            args.farewell.with_suffix(f".{dist.get_rank()}").write_text(f"logged: {logged}")
        destroy_process_group()
    sys.exit(0)


if __name__ == "__main__":
    main()
