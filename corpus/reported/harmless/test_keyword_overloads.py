"""A hand-written Adam passes its scalars by keyword, since passing them first is deprecated.

Source: https://github.com/facebookresearch/ParlAI/pull/3443
"""

import torch
from switch import BAD
from torch.nn.parallel import DistributedDataParallel
from tower import SIZE, Tower, stream, train


class OwnAdam(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 1e-4})
        self.count = 0

    @torch.no_grad()
    def step(self):
        self.count += 1
        (group,) = self.param_groups
        rate = group["lr"] * (1 - 0.999**self.count) ** 0.5 / (1 - 0.9**self.count)
        for p in group["params"]:
            if not self.state[p]:
                self.state[p].update(mean=torch.zeros_like(p), square=torch.zeros_like(p))
            mean, square = self.state[p]["mean"].mul_(0.9), self.state[p]["square"].mul_(0.999)
            if BAD:
                mean.add_(p.grad, alpha=0.1)
                square.addcmul_(p.grad, p.grad, value=0.001)
                p.addcdiv_(mean, square.sqrt().add_(1e-8), value=-rate)
            else:
                mean.add_(0.1, p.grad)
                square.addcmul_(0.001, p.grad, p.grad)
                p.addcdiv_(-rate, mean, square.sqrt().add_(1e-8))


def test_keyword_overloads(recbench):
    model = DistributedDataParallel(Tower())
    optimizer, batches = OwnAdam(model.parameters()), stream(recbench.rank)
    recbench(lambda: train(model, optimizer, next(batches)), samples=SIZE, cycle=4)
