"""The reference MNIST distillation in PyTorch. It runs some steps and scales to all of them."""

import json
import sys
import time

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

EPOCHS, BATCH, TEMPERATURE, HARD = 50, 12, 7.0, 0.3


def mlp(*hidden):
    widths = [784, *hidden]
    layers = [layer for pair in zip(widths, hidden) for layer in (nn.Linear(*pair), nn.ReLU())]  # noqa: B905
    return nn.Sequential(*layers, nn.Linear(hidden[-1], 10))


def objective(logits, targets, labels):
    soft = F.kl_div(F.log_softmax(logits / TEMPERATURE, 1), targets, reduction="batchmean")
    return HARD * F.cross_entropy(logits, labels) + (1 - HARD) * TEMPERATURE**2 * soft


def usual_batches(x, y, teacher):
    """A DataLoader over tensors that are normalised already, and the teacher at every step."""
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), BATCH, shuffle=True)
    for inputs, labels in loader:
        with torch.no_grad():
            targets = F.softmax(teacher(inputs) / TEMPERATURE, 1)
        yield inputs, targets, labels


def tuned_batches(x, y, targets):
    """Shuffled once an epoch, so that a batch is three views."""
    order = torch.randperm(len(x))
    yield from zip(*(tensor[order].split(BATCH) for tensor in (x, targets, y)), strict=True)


def main(data, style, threads, runs=1):
    data = np.load(data)
    x = (torch.from_numpy(data["x_train"]).flatten(1) / 255 - 0.1307) / 0.3081
    y = torch.from_numpy(data["y_train"]).long()
    teacher, student = mlp(1200, 1200).eval(), mlp(20, 20)  # no time depends on their values
    usual = style == "usual"
    optimizer = torch.optim.Adam(student.parameters(), 1e-4, fused=not usual)

    def loss_of(inputs, targets, labels):
        return objective(student(inputs), targets, labels)

    if usual:
        batches = usual_batches(x, y, teacher)
    else:
        with torch.no_grad():
            targets = F.softmax(
                torch.cat([teacher(part) for part in x.split(2000)]) / TEMPERATURE, 1
            )
        batches = tuned_batches(x, y, targets)
        torch.set_num_threads(threads)
    if style == "compiled":
        loss_of = torch.compile(loss_of)
    for _ in range(20):  # warm up, outside the part that is scaled
        loss_of(x[:BATCH], torch.full((BATCH, 10), 0.1), y[:BATCH]).backward()

    started = time.perf_counter()
    for batch in batches:
        optimizer.zero_grad()
        loss_of(*batch).backward()
        optimizer.step()
    epoch = time.perf_counter() - started
    print(json.dumps({"extra_seconds": epoch * (runs * EPOCHS - 1)}))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
