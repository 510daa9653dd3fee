"""What `kdjax evaluate` and `kdjax predict` do, as a PyTorch script that imports little."""

import json
import sys
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from PIL import Image

from experiments import torch_models

BATCH = 100


def main(command, source, weights, style):
    model = torch_models.build("resnet20").eval()
    model.load_state_dict(safetensors.torch.load_file(weights))
    model = model.to(memory_format=torch.channels_last)
    model = torch.compile(model, options={"freezing": True}) if style == "compiled" else model

    @torch.inference_mode()
    def logits(pixels):
        return model((torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255 - 0.5) / 0.25)

    if command == "evaluate":
        x, y = np.load(source).values()
        found = torch.cat([logits(x[start : start + BATCH]) for start in range(0, len(x), BATCH)])
        print(json.dumps({"test_accuracy": np.mean(found.argmax(1).numpy() == y)}))
        return
    files = sorted(Path(source).rglob("*.png"))
    for start in range(0, len(files), BATCH):
        batch = files[start : start + BATCH]
        best = (
            logits(np.stack([Image.open(file).convert("RGB") for file in batch])).softmax(1).max(1)
        )
        for file, probability, label in zip(batch, *(part.tolist() for part in best), strict=True):
            print(json.dumps({"file": str(file), "class": label, "probability": probability}))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
