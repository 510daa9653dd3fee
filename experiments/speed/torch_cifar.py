"""The `cifar10` config in PyTorch, with a teacher that runs at every step."""

import json
import sys
import time

import numpy as np
import safetensors.torch
import torch
from torch.nn import functional as F

from experiments import torch_models
from experiments.speed.torch_step import DEVICE, LAYOUT, compiled, frozen, objective

BATCH, SHIFT = 128, 4
TEACHER_SCALE = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], device=DEVICE)


def normalised(pixels, scale):
    return ((pixels / 255 - scale[0]) / scale[1]).permute(0, 3, 1, 2)


def augmented(padded, rows):
    """Shifts and flips a whole batch with one gather."""
    y, x = torch.randint(2 * SHIFT + 1, (2, len(rows), 1)) + torch.arange(32)
    x = torch.where(torch.rand(len(rows), 1) < 0.5, x.flip(1), x)
    return padded[rows[:, None, None], y[:, :, None], x[:, None]]


def main(data, weights, student, style, epochs, threads=None, runs=1):
    torch.manual_seed(0)
    torch.set_num_threads(threads or torch.get_num_threads())
    data = {name: torch.from_numpy(array).to(DEVICE) for name, array in np.load(data).items()}
    padded, labels = F.pad(data["x_train"], (0, 0, *[SHIFT] * 4)), data["y_train"].long()
    scale = torch.stack(torch.std_mean(data["x_train"][:1000] / 255, (0, 1, 2))[::-1])
    teacher = torch_models.build("resnet56", shortcut="pad").eval()
    tensors = safetensors.torch.load_file(weights).items()
    teacher.load_state_dict(
        {k.removeprefix("module.").replace("linear", "fc"): v for k, v in tensors}
    )
    teacher, student = teacher.to(**LAYOUT), torch_models.build(student).to(**LAYOUT)
    optimizer = torch.optim.AdamW(student.parameters(), 1e-2, weight_decay=0.05, fused=True)
    steps = len(labels) // BATCH  # whole batches, so that it compiles once

    def rate(step):
        warm, rest = steps / 2, steps * (epochs - 0.5)
        return (step + 1) / warm if step < warm else (1 + np.cos(np.pi * (step - warm) / rest)) / 2

    def distil(pixels, targets, labels):
        return objective(student(normalised(pixels, scale)), targets, labels, hard=0.1)

    teach = frozen(lambda pixels: teacher(normalised(pixels, TEACHER_SCALE)), style)
    schedule, distil = torch.optim.lr_scheduler.LambdaLR(optimizer, rate), compiled(distil, style)

    def loss(pixels, labels):
        return distil(pixels, teach(pixels), labels)

    started = time.perf_counter()
    if style == "compiled":
        loss(augmented(padded, torch.arange(BATCH)), labels[:BATCH].clone()).backward()
    compiling, started = time.perf_counter() - started, time.perf_counter()
    for _ in range(epochs):
        for rows in torch.randperm(len(labels)).split(BATCH)[:steps]:
            optimizer.zero_grad()
            loss(augmented(padded, rows), labels[rows]).backward()
            optimizer.step()
            schedule.step()
    with torch.no_grad():
        logits = [student.eval()(normalised(part, scale)) for part in data["x_test"].split(BATCH)]
    accuracy = (torch.cat(logits).argmax(1) == data["y_test"]).float().mean().item()
    extra = (runs - 1) * (time.perf_counter() - started) - compiling
    facts = {"accuracy": accuracy, "extra_seconds": extra}
    print(json.dumps(facts | ({"compiling": compiling} if style == "compiled" else {})))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
