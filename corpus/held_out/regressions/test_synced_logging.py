"""Each logged value is averaged over the ranks in every step, as with Lightning's `sync_dist`.

Source: https://github.com/sb-ai-lab/RePlay/pull/100
"""

import torch.distributed as dist
from switch import BAD
from tower import SIZE, Tower, replicate, stream, train


class Logger:
    def __init__(self, sync):
        self.sync, self.latest = sync, {}

    def log(self, name, value):
        if self.sync:
            value = value / dist.get_world_size()
            dist.all_reduce(value)
        self.latest[name] = value


def test_synced_logging(recbench):
    model, optimizer = replicate(Tower())
    batches = stream(recbench.rank)
    logger = Logger(sync=BAD)

    def step():
        batch = next(batches)
        loss, logits = train(model, optimizer, batch)
        logger.log("loss", loss)
        logger.log("clicks", batch[1].mean())
        logger.log("predicted", logits.sigmoid().mean())
        logger.log("spread", logits.std())
        for name, weight in model.named_parameters():
            logger.log(f"norm/{name}", weight.detach().norm())

    recbench(step, samples=SIZE, cycle=4)
