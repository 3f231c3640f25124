"""An event log finds its caller by building the whole stack, with source text, instead of taking
one frame.
"""

import inspect
import json
import sys
import time

from common import clicks, log_loss, mlp, replicate, start, update
from switch import BAD


def event(name):
    frame = inspect.stack()[1].frame if BAD else sys._getframe(1)
    json.dumps({"event": name, "line": frame.f_lineno, "time": time.time()})


def main():
    rank = start()
    net = mlp()
    for layer in net[::2]:
        layer.register_forward_pre_hook(lambda *_: event("layer_start"))
        layer.register_forward_hook(lambda *_: event("layer_stop"))
    model, optimizer = replicate(net)
    for batch in clicks(rank):
        update(optimizer, log_loss(model, batch))


def test_caller_lookup(recbench):
    recbench.script(__file__)


if __name__ == "__main__":
    main()
