"""Autograd's anomaly detection stays on after a hunt for NaNs.

Source: https://github.com/Lightning-AI/pytorch-lightning/issues/17359
"""

import torch
from switch import BAD
from tower import SIZE, Tower, log_loss, replicate, stream


def test_anomaly_detection(recbench):
    (model, optimizer), batches = replicate(Tower()), stream(recbench.rank)

    def step():
        features, labels = next(batches)
        optimizer.zero_grad()
        with torch.autograd.set_detect_anomaly(BAD):
            loss = log_loss(model(features), labels)
            loss.backward()
        optimizer.step()

    recbench(step, samples=SIZE, cycle=4)
