"""A debug message becomes an f-string, so its tensors are formatted although it is never logged.

Source: https://github.com/NVIDIA-NeMo/Emerging-Optimizers/pull/255
"""

import logging

from switch import BAD
from tower import SIZE, Tower, replicate, stream, train

log = logging.getLogger(__name__)
log.setLevel(logging.INFO)


def test_eager_debug(recbench):
    (model, optimizer), batches = replicate(Tower()), stream(recbench.rank)

    def step():
        train(model, optimizer, next(batches))
        for name, parameter in model.named_parameters():
            if BAD:
                log.debug(f"gradient of {name}: {parameter.grad}")
            else:
                log.debug("gradient of %s: %s", name, parameter.grad)

    recbench(step, samples=SIZE, cycle=4)
