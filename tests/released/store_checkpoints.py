"""Stores runs whose checkpoints 0.2.0 read differently. Run it with that release's code."""

import contextlib
import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import timm
import transformers
from huggingface_hub import constants

import kdjax
from tests import helpers
from tests.language import tiny as language
from tests.text import tiny as text

SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "intermediate_size": 8}
TRAIN = {"epochs": 1, "batch_size": 32, "learning_rate": 0.02}
# A teacher that runs in PyTorch is fingerprinted with its name, so a local path would not do.
COMMIT = "a" * 40
TIMM_SNAPSHOT = f"inputs/hub/models--local--timm/snapshots/{COMMIT}"


def create_jobs():
    Path("inputs").mkdir()
    pixels, labels = helpers.images(60), np.arange(60) % 2
    np.savez(
        "inputs/images.npz",
        x_train=pixels[:48],
        y_train=labels[:48],
        x_test=pixels[48:],
        y_test=labels[48:],
        class_names=["cat", "dog"],
    )
    text.write_rows(Path("inputs/texts.csv"), ["text", "label"], *text.reviews(80))
    language.write_records(Path("inputs/language.jsonl"), language.texts(40))

    sizes = SIZES | {"max_position_embeddings": 32}
    text.saved(Path("inputs/unsorted"), id2label={0: "yes", 1: "no"}, **sizes)
    text.saved(Path("inputs/tokens"), "DistilBertForTokenClassification", hidden_dim=8, **sizes)
    language.saved(Path("inputs/llama"), is_causal=False, **sizes)
    vit_sizes = {"img_size": 8, "patch_size": 4, "embed_dim": 8, "depth": 1, "num_heads": 2}
    model = timm.create_model("vit_tiny_patch16_224", num_classes=2, **vit_sizes)
    timm.models._hub.save_for_hf(model, TIMM_SNAPSHOT, safe_serialization=True)
    config = transformers.ViTConfig(
        image_size=8, patch_size=4, num_attention_heads=2, id2label={0: "a", 1: "b"}, **SIZES
    )
    transformers.ViTForImageClassification(config).save_pretrained("inputs/vit")
    Path("inputs/vit/preprocessor_config.json").write_text(json.dumps({"size": 8}))

    image_job = {
        "data": {"source": "inputs/images.npz"},
        "student": {"model": "mlp", "options": {"hidden": []}},
    }
    cut = {"student": {"from_teacher": {"hidden": 4}}}
    text_job = cut | {"data": {"source": "inputs/texts.csv"}}
    rows = {"source": "inputs/language.jsonl", "sequence_length": 32}
    return {
        "unsorted": text_job,
        "tokens": text_job,
        "llama": cut | {"task": "language_model", "data": rows},
        "timm": image_job,
        "vit": image_job,
    }


if __name__ == "__main__":
    target = Path(__file__).resolve().parent / "cases-0.2.0/checkpoints"
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        constants.HF_HUB_CACHE, constants.HF_HUB_OFFLINE = "inputs/hub", True
        for name, job in create_jobs().items():
            weights = f"hf:local/timm@{COMMIT}" if name == "timm" else f"inputs/{name}"
            teacher = {"weights": weights, "min_accuracy": 0, "train": TRAIN}
            settings = {"workdir": name, "baseline": False, "confirm": False, "train": TRAIN}
            kdjax.distill(job | settings | {"teacher": teacher})
        for path in Path().rglob("*"):
            if path.suffix in (".yaml", ".txt", ".json"):  # relative paths open anywhere
                path.write_text(path.read_text().replace(f"{Path.cwd()}/", ""))
        unread = shutil.ignore_patterns(".lock", "tensorboard", "report.html", "checkpoints")
        shutil.copytree(directory, target, ignore=unread)
