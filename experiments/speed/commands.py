"""What happens around the steps: reading data, using a trained model, and starting up."""

import functools
import tempfile

from experiments import common
from experiments.speed.bench import STYLES, Row, Side, in_turns

TINY = {"train.epochs": 1, "train.augment": {}, "baseline": False}


def feeding(bench):
    """The share of the second epoch that the loop spends asking for data.

    A step may be running meanwhile, so the step itself waits for no more than this.
    """
    files = _files(bench)
    for name, source in (("an image folder", files / "images"), ("TFDS", "tfds:sample")):
        for how, memory_gb in (("", 2), (", streamed", 0)):
            changes = {"data.source": source, "data.memory_gb": memory_gb, "train.epochs": 2}
            changes |= {"student.model": "resnet8", "train.augment.views": 1}
            side = bench.train(
                "cifar10", bench.cifar() | changes, probed=True, TFDS_DATA_DIR=files / "tfds"
            )
            (first, second), waits = side.facts["rows"], side.facts["waits"]
            epoch = second["seconds"] - first["seconds"]
            result = f"waits {sum(waits[len(waits) // 2 :]) / epoch:.1%}"
            yield Row(f"epoch from {name}{how}", "5%", side._replace(seconds=epoch), result=result)


def deployed(bench):
    """A ResNet-20, once both sides' caches of compiled code are warm."""
    files, run, weights = _files(bench), bench.workdir / "resnet20", bench.workdir / "r.safetensors"
    if not (run / "student").exists():
        common.train("cifar10", run, bench.cifar() | TINY)
    bench.rival("torch_step", model="resnet20", path=weights)
    for command, flag, suffix in (("evaluate", ["--data"], ".npz"), ("predict", [], "")):
        for count, styles in ((1, STYLES[:1]), (10_000, STYLES)):
            source = files / f"{count}{suffix}"
            given = {"command": command, "source": source, "weights": weights}
            with tempfile.TemporaryDirectory() as cache:
                ours = functools.partial(
                    bench.command, command, run / "student", *flag, source, cache=cache
                )
                contenders = {"kdjax": ours} | {
                    style: functools.partial(bench.rival, "torch_predict", style=style, **given)
                    for style in styles
                }
                cold = in_turns(contenders, 1)["kdjax"]
                sides = in_turns(contenders, bench.rounds)
            ours = sides.pop("kdjax")._replace(compiling=cold.compiling)
            work = f"{command}, {count:,} image{'s' * (count > 1)}"
            yield Row(work, "2×" if count > 1 else "1×", ours, sides)


def startup(bench):
    def python(*arguments, code=0):
        return Side(*common.timed(*arguments, code=code, allocator={})[:2])

    contenders = {
        "help": lambda: python("-m", "kdjax.train", "--help"),
        "error": lambda: python("-m", "kdjax.train", "--config", "mnist", "loss.alpha=1", code=1),
        "jax": lambda: python("-c", "import jax"),
        "kdjax": lambda: python("-c", "from kdjax import distillation_loss"),
    }
    sides = in_turns(contenders, 5)
    yield Row("`--help`", "1 s", sides["help"], result="")
    yield Row("a config error", "1 s", sides["error"], result="")
    beyond = f"{sides['kdjax'].seconds - sides['jax'].seconds:+.2f} s on JAX"
    yield Row("importing a loss", "+0.3 s", sides["kdjax"], result=beyond)

    with tempfile.TemporaryDirectory() as cache:
        first, second = (
            bench.train("digits", {"baseline": True, "confirm": False}, cache=cache) for _ in "12"
        )
    result = f"compiles {second.facts['compilations']} of {first.facts['compilations']}"
    yield Row("the `digits` config again", "0", second._replace(compiling=None), result=result)


def _files(bench):
    if not ((root := bench.workdir / "files") / "done").exists():
        bench.rival("files", source=bench.data / "cifar10-sample.npz", root=root)
    return root
