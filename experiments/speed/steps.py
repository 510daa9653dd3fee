"""Time per step. kdjax goes through its train command, with batching, augmentation and metrics."""

import functools
import tempfile
from typing import NamedTuple

import numpy as np

from experiments.speed.bench import STYLES, Row, in_turns, step_seconds


class Work(NamedTuple):
    student: str
    teacher: str | None
    """A CNN that runs at every step. None is cached logits."""
    batch: int
    steps: int
    """In an epoch."""
    side: int = 32
    hidden: tuple[int, ...] = ()
    dropout: float = 0
    """With any, it is a teacher in training, and learns from labels alone."""
    features: bool = False

    @property
    def name(self):
        if self.teacher:
            size = f", {self.side} px" * (self.side != 32) + " with features" * self.features
            student = "a user's Flax CNN" if ":" in self.student else self.student
            return f"{self.teacher} → {student}{size}, batch {self.batch}"
        if self.student != "mlp":
            return f"{self.student}, {self.side} px, batch {self.batch}"
        role = "teacher" if self.dropout else "student"
        return f"MLP {role} {'-'.join(map(str, self.hidden))}, batch {self.batch}"


def mlp(hidden, batch, examples=60_000, dropout=0):
    return Work("mlp", None, batch, examples // batch, 28, hidden, dropout)


MLPS = {
    mlp((20, 20), 128): "4×",
    mlp((20, 20), 1024): "2×",
    mlp((1200, 1200), 128, 12_800, 0.2): "1.5×",
}
WIDE = Work("resnet8x4", "resnet32x4", 64, 10)
CNNS = {
    Work("resnet20", "resnet56", 64, 24): "2×",
    WIDE: "2×",
    Work("mobilenet_v2", "resnet18", 32, 14, features=True): "1.5×",
}
# Nothing was tuned on these.
OTHERS = {
    mlp((300, 100), 48): "",
    Work("wrn_16_2", "wrn_40_2", 24, 20, side=40): "1.5×",
    Work("experiments.speed.own_cnn:Net", "resnet20", 64, 20): "1.5×",
    Work("mobilenet_v2", "resnet18", 8, 10, side=224): "1.5×",
}
# PyTorch's side of these is timm's.
MOBILE = {
    Work("mobilenetv3_small_100", None, 32, 20, side=96): "1.5×",
    Work("efficientnet_b0", None, 32, 12, side=96): "1.5×",
}


def compare(targets, bench):
    for work, target in targets.items():
        if bench.on_gpu:
            work, target = work._replace(steps=work.steps * (20 if work.teacher else 1)), ""
        with tempfile.TemporaryDirectory() as scratch:
            changes = _prepare(bench, work, scratch)
            contenders = {"kdjax": functools.partial(_ours, bench, work, changes)} | {
                style: functools.partial(bench.rival, "torch_step", style=style, **work._asdict())
                for style in STYLES
            }
            sides = in_turns(contenders, bench.rounds)
        ours, flops = sides.pop("kdjax"), sides["eager"].facts["flops"]
        yield Row(f"step: {work.name}", target, ours, sides, flops=flops)


def on_gpu(bench):
    (row,) = compare({WIDE: ""}, bench)
    for style, target in zip(STYLES, ("4×", "2×"), strict=True):
        yield row._replace(target=target, rivals={style: row.rivals[style]})


def mixed_precision(bench):
    work = Work("resnet20", "resnet56", 512, 20)

    def run(precision):
        with tempfile.TemporaryDirectory() as scratch:
            changes = _prepare(bench, work, scratch)
            return _ours(bench, work, changes | {"train.precision": precision})

    runs = {name: functools.partial(run, name) for name in ("float32", "bfloat16")}
    full, half = in_turns(runs, bench.rounds).values()
    result = (
        f"{full.seconds / half.seconds - 1:.0%} faster, "
        f"{1 - half.peak_gb / full.peak_gb:.0%} less memory"
    )
    yield Row(f"step: {work.name}, bfloat16 against our float32", "40%, 35%", half, result=result)


def _ours(bench, work, changes):
    return step_seconds(bench.train("digits", changes, probed=bench.on_gpu), work.batch)


def _prepare(bench, work, folder):
    """Writes random data and a random teacher, as no time depends on their values."""
    is_cnn = work.student != "mlp"
    count, random = work.batch * work.steps, np.random.default_rng(0)
    x = random.integers(256, size=(count, work.side, work.side, 3 if is_cnn else 1), dtype="u1")
    y = np.arange(count) % 10
    np.savez(f"{folder}/data.npz", x_train=x, y_train=y, x_test=255 - x[:8], y_test=y[:8])
    train = {"epochs": 4 if is_cnn else 9, "batch_size": work.batch, "evaluate_every": 9}
    student, loss = {"model": work.student}, {}
    if work.teacher:
        weights = f"{folder}/teacher.safetensors"
        bench.rival("torch_step", model=work.teacher, path=weights, side=work.side)
        teacher = {"model": work.teacher, "weights": weights, "mean": 0.5, "std": 0.25}
        train |= {"optimizer": "sgd", "augment": {"shift": 4}}
    else:
        np.save(f"{folder}/logits.npy", random.standard_normal((count, 10), np.float32))
        teacher = {"logits": f"{folder}/logits.npy"}
        student["options"] = (
            {} if is_cnn else {"hidden": list(work.hidden), "dropout": work.dropout}
        )
    if work.dropout:
        loss = {"hard_weight": 1, "soft_weight": 0}
    if work.features:
        pairs = [{"student": name, "teacher": name} for name in ("layer2", "layer3")]
        loss = {"preset": "large_gap", "features": pairs}
    return {
        "data.source": f"{folder}/data.npz",
        "teacher": teacher | {"min_accuracy": 0},
        "student": student,
        "loss": loss,
        "train": train,
    }
