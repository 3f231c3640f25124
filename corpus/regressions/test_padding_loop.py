"""A jagged feature is padded row by row in Python, instead of by FBGEMM's one operator.

Source: https://github.com/meta-pytorch/torchrec/pull/438
"""

import torch
from switch import BAD
from torch.nn.utils.rnn import pad_sequence
from torchrec import JaggedTensor
from tower import SIZE, WIDTH, Tower, replicate, train


def padded(jagged):
    if BAD:
        return pad_sequence(jagged.to_dense(), batch_first=True)
    return jagged.to_padded_dense(WIDTH)


def test_padding_loop(recbench):
    model, optimizer = replicate(Tower())
    g = torch.Generator().manual_seed(recbench.rank)
    lengths = torch.arange(SIZE) % WIDTH + 1
    dwell_times = JaggedTensor(torch.rand(int(lengths.sum()), generator=g), lengths=lengths)
    labels = torch.rand(SIZE, generator=g).round()
    recbench(lambda: train(model, optimizer, (padded(dwell_times), labels)), samples=SIZE)
