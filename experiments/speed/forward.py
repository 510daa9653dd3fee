"""Inference alone, once it is warm: a ViT teacher's pass, and a student's ONNX graph."""

import functools
import json
import sys
import tempfile
import timeit

import numpy as np

from experiments.speed.bench import STYLES, Row, in_turns

VIT, IMAGES, MOBILE, SIDE = "vit_small_patch14_dinov2", 32, "mobilenetv2_100", 96


def rows(bench):
    own = functools.partial(bench.rival, "forward", python=sys.executable)
    contenders = {"kdjax": functools.partial(own, what="our_pass")} | {
        style: functools.partial(bench.rival, "forward", what="their_pass", style=style)
        for style in STYLES
    }
    sides = in_turns(contenders, bench.rounds)
    yield Row("DINOv2-small at 224 px, an image", "1.2×", sides.pop("kdjax"), sides)

    with tempfile.TemporaryDirectory() as folder:
        files = {"kdjax": f"{folder}/ours.onnx", "its export": f"{folder}/theirs.onnx"}
        own(what="our_export", file=files["kdjax"])
        bench.rival("forward", what="their_export", file=files["its export"])
        runs = {
            name: functools.partial(own, what="run_onnx", file=file) for name, file in files.items()
        }
        sides = in_turns(runs, 3 * bench.rounds)
    yield Row(
        f"mobilenet_v2 at {SIDE} px in ONNX Runtime, an image", "1×", sides.pop("kdjax"), sides
    )


def _seconds(call, repeat):
    call()
    return np.median(timeit.repeat(call, number=1, repeat=repeat))


def _predictor(name, side):
    from experiments.profile_step import model_for
    from kdjax.models.predictor import Predictor

    model = model_for(name, side)
    return Predictor(model, model.module.init(0))


def our_pass():
    teacher, x = _predictor(VIT, 224), np.ones((IMAGES, 224, 224, 3), np.uint8)
    return _seconds(lambda: teacher(x), 3) / IMAGES


def their_pass(style):
    import timm
    import torch

    from experiments.speed.torch_step import frozen

    teacher = frozen(timm.create_model(VIT, img_size=224, num_classes=10).eval(), style)
    x = torch.randn(IMAGES, 3, 224, 224)
    return (
        min(_seconds(lambda n=n: [teacher(part) for part in x.split(n)], 3) for n in (8, 32))
        / IMAGES
    )


def our_export(file):
    from pathlib import Path

    from kdjax.formats.onnx import to_onnx, write_onnx

    write_onnx(to_onnx(_predictor(MOBILE, SIDE)), Path(file))


def their_export(file):
    import timm
    import torch

    model, x = timm.create_model(MOBILE, num_classes=10).eval(), torch.zeros(2, 3, SIDE, SIDE)
    torch.onnx.export(model, (x,), file, dynamic_shapes=({0: "batch"},), verbose=False)


def run_onnx(file):
    """Ours also standardises its uint8 input."""
    import onnxruntime

    (given,) = (session := onnxruntime.InferenceSession(file)).get_inputs()
    x = np.ones((1, *given.shape[1:]), np.uint8 if "uint8" in given.type else np.float32)
    return _seconds(lambda: session.run(None, {given.name: x}), 1000)


if __name__ == "__main__":
    given = json.loads(sys.argv[1])
    print(json.dumps({"seconds": globals()[given.pop("what")](**given)}))
