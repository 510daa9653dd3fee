"""PyTorch teachers as a user would write them."""

import torch
from torch import nn

ENDINGS = {
    "softmax": lambda z: z.softmax(-1),
    "log_softmax": lambda z: z.log_softmax(-1),
    "sigmoid": lambda z: z.sigmoid()[:, 0],
    "dict": lambda z: {"aux": 0 * z, "out": z},
}


class Ending(nn.Module):
    """The twin of `own_code.Ending`."""

    def __init__(self, num_classes, ending="logits"):
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(784, 96), nn.Linear(96, 48)
        self.fc3 = nn.Linear(48, 1 if ending in ("one logit", "sigmoid") else num_classes)
        self.ending = ENDINGS.get(ending, lambda z: z)

    def forward(self, x):
        return self.ending(self.fc3(torch.relu(self.fc2(torch.relu(self.fc1(x.flatten(1)))))))
