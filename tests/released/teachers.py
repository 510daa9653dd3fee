"""The user's code that the runs in cases-0.2.0/teachers name. They depend on every line of it."""

import numpy as np
import torch
from flax import nnx

# Each class is bright in one channel, so these weights tell them apart.
WEIGHTS = 4 * np.eye(3, dtype=np.float32)


class TorchTeacher(torch.nn.Module):
    def __init__(self, num_classes=3):
        super().__init__()
        self.head = torch.nn.Linear(3, num_classes, bias=False)
        self.head.weight.data = torch.tensor(WEIGHTS)

    def forward(self, images):
        return self.head(images.mean((2, 3)))


class FlaxTeacher(nnx.Module):
    def __init__(self):
        self.weights = nnx.Param(WEIGHTS / 256)

    def __call__(self, images):
        return images.mean((1, 2)) @ self.weights[...]


class Estimator:
    classes_ = np.arange(3)

    def predict_proba(self, images):
        return 0.125 + 0.625 * np.eye(3)[images.sum((1, 2)).argmax(1)]


def create_teachers():
    """Returns by run name what `kdjax.distill` takes as `teacher`."""
    scaling = {"mean": 0.5, "std": 0.25}
    return {
        "head": {"weights": "source/teacher", "finetune": "head", "head_on": "hidden1"},
        "finetuned": {"weights": "source/teacher", "finetune": True, "train": {"epochs": 2}},
        "ensemble": {"ensemble": [{"weights": "source/teacher"}, {"weights": "source/student"}]},
        "onnx": {"weights": "teacher.onnx", "mean": 0, "std": 1 / 255},
        "logits": {"logits": "logits.npy"},
        "torch": {"model": f"torch:{__name__}:TorchTeacher"} | scaling,
        "torch_object": {"model": TorchTeacher()} | scaling,
        "flax_object": FlaxTeacher(),
        "estimator": Estimator(),
    }
