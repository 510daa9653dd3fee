"""Compares Hub models as kdjax loads them with their own library's logits.

Each of timm's is also exported, and loaded back into timm. timm needs torchvision, and so an
environment of its own, whose Python --python names.
"""

import subprocess
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from experiments import common
from kdjax.config.schema import DataConfig, TeacherConfig
from kdjax.data.arrays import from_arrays
from kdjax.data.dataset import Dataset
from kdjax.formats.pretrained import prepare_predictor
from kdjax.formats.pytorch import write_state_dict
from kdjax.tasks.classification import Classification

# With the side of the images, and the model of timm's that takes the export.
MODELS = [
    *(
        (f"timm/{name}", 224, name.partition(".")[0])
        for name in (
            "resnet18.a1_in1k",
            "resnet50.a1_in1k",
            "mobilenetv2_100.ra_in1k",
            "mobilenetv3_small_100.lamb_in1k",
            "efficientnet_b0.ra_in1k",
            "convnext_tiny.in12k_ft_in1k",
            "vit_tiny_patch16_224.augreg_in21k_ft_in1k",
        )
    ),
    ("timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k", 96, "vit_tiny_patch16_224"),
    ("microsoft/resnet-50", 224, "resnet50"),
    ("google/vit-base-patch16-224", 224, "vit_base_patch16_224"),
    ("facebook/dinov2-small", 518, "vit_small_patch14_dinov2"),
]
THEIRS = """
import sys, numpy, timm, torch
name, twin, folder = sys.argv[1:]
x, options = torch.tensor(numpy.load(f"{folder}/x.npy")).movedim(-1, 1) / 255, {}
if x.shape[-1] != 224:
    options["dynamic_img_size"] = True
exported = timm.create_model(twin, num_classes=1000, **options).eval()
exported.load_state_dict(torch.load(f"{folder}/exported.pt"))
if name.startswith("timm/"):
    run = timm.create_model(name[5:], pretrained=True, **options).eval()
    mean, std = (run.pretrained_cfg[key] for key in ("mean", "std"))
else:
    import transformers
    model = transformers.AutoModelForImageClassification.from_pretrained(name)
    run, scale = lambda x: model(x).logits, transformers.AutoImageProcessor.from_pretrained(name)
    if "dinov2" in name:  # it has no head of its own
        run = lambda x: exported.head(model.dinov2(x).pooler_output)
    mean, std = scale.image_mean, scale.image_std
x = (x - torch.tensor(mean)[:, None, None]) / torch.tensor(std)[:, None, None]
with torch.no_grad():
    numpy.save(f"{folder}/logits.npy", torch.stack([run(x), exported(x)]))
"""


def compare(arguments, name, side, twin):
    images = np.load(arguments.data)["x_test"][:4]
    x = np.stack([Image.fromarray(image).resize((side, side)) for image in images])
    arrays = {"x_train": x, "x_test": x, "y_train": np.arange(4), "y_test": np.arange(4)}
    config = DataConfig(source="demo", classes=1000)
    contents = from_arrays(arrays, config, Classification)
    data = Dataset(contents.modality, contents.task, **contents.splits)
    section = TeacherConfig(weights=f"hf:{name}", input_size=side)
    ours = prepare_predictor(section, data, 0, trains="dinov2" in name)
    with tempfile.TemporaryDirectory() as folder:
        np.save(f"{folder}/x.npy", x)
        write_state_dict(ours.variables, Path(folder, "exported.pt"))
        subprocess.run([arguments.python, "-c", THEIRS, name, twin, folder], check=True)
        errors = np.abs(ours(x) - np.load(f"{folder}/logits.npy")).max((1, 2))
    return [name, side, *(f"{error:.1e}" for error in errors)]


def main():
    arguments = common.parser(
        __doc__, "hub", python="a Python that has timm and transformers", data="cifar10-sample.npz"
    ).parse_args()
    headings = ["model", "pixels", "largest difference in a logit", "exported to timm"]
    common.print_table(headings, (compare(arguments, *model) for model in MODELS))


if __name__ == "__main__":
    main()
