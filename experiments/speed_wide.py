"""Loss and gradient on logits of language-model size, each contender in a process of its own."""

import json
import sys
import time

import numpy as np

from experiments import common

TEMPERATURE = 2.0
WIDTHS = (512, 1024)  # of the student's and the teacher's hidden states


def arrays(*shapes, classes):
    random = np.random.default_rng(0)
    floats = [random.standard_normal(shape, np.float32) for shape in shapes]
    return [*floats, random.integers(classes, size=shapes[0][0]), random.random(shapes[0][0]) < 0.9]


def kdjax_logits(rows, classes):
    import jax

    import kdjax

    def loss(student, teacher, labels, mask):
        return kdjax.distillation_loss(
            student, teacher, labels, temperature=TEMPERATURE, where=mask
        )

    given = jax.device_put(arrays((rows, classes), (rows, classes), classes=classes))
    step = jax.jit(jax.value_and_grad(loss, has_aux=True))
    return lambda: float(jax.block_until_ready(step(*given))[0][0])


def torch_logits(rows, classes):
    import torch
    from torch.nn import functional as F

    @torch.compile
    def loss(student, teacher, labels, mask):
        log_q, log_p = (F.log_softmax(x / TEMPERATURE, -1) for x in (student, teacher))
        soft = TEMPERATURE**2 * F.kl_div(log_q, log_p, reduction="none", log_target=True).sum(-1)
        hard = F.cross_entropy(student, labels, reduction="none")
        return ((hard + soft) * mask).sum() / mask.sum() / 2

    device = "cuda" if torch.cuda.is_available() else "cpu"
    student, *rest = (
        torch.from_numpy(x).to(device)
        for x in arrays((rows, classes), (rows, classes), classes=classes)
    )
    student.requires_grad_()

    def step():
        total = loss(student, *rest)
        torch.autograd.grad(total, student)
        return total.item()

    return step


def from_hidden(rows, classes, fused):
    import jax

    import kdjax

    def loss(hidden, kernel, theirs, their_kernel, labels, mask):
        options = {"temperature": TEMPERATURE, "where": mask}
        if fused:
            return kdjax.linear_distillation_loss(
                hidden, kernel, theirs, their_kernel, labels, **options
            )
        return kdjax.distillation_loss(hidden @ kernel, theirs @ their_kernel, labels, **options)

    given = arrays(
        *(shape for width in WIDTHS for shape in ((rows, width), (width, classes))), classes=classes
    )
    given = jax.device_put([given[0] / 16, given[1], given[2] / 16, *given[3:]])
    step = jax.jit(jax.value_and_grad(loss, (0, 1), has_aux=True)).lower(*given).compile()
    memory = step.memory_analysis()
    print(json.dumps({"gb": (memory.temp_size_in_bytes + memory.output_size_in_bytes) / 2**30}))
    return lambda: float(jax.block_until_ready(step(*given))[0][0])


CONTENDERS = {
    "kdjax": kdjax_logits,
    "torch": torch_logits,
    "plain": lambda *size: from_hidden(*size, fused=False),
    "fused": lambda *size: from_hidden(*size, fused=True),
}


def measure(name, rows, classes, repeats):
    step, times = CONTENDERS[name](int(rows), int(classes)), []
    for _ in range(1 + int(repeats)):
        started = time.perf_counter()
        value = step()
        times.append(time.perf_counter() - started)
    print(json.dumps({"seconds": np.median(times[1:]), "value": value}))


def contest(names, rows, classes, repeats, allocator):
    results = []
    for name in names:
        process = common.timed(
            "-m", "experiments.speed_wide", name, rows, classes, repeats, allocator=allocator
        )
        results.append(
            {"peak": process.peak_gb}
            | {k: v for line in process.output.splitlines() for k, v in json.loads(line).items()}
        )
    np.testing.assert_allclose(results[0]["value"], results[1]["value"], rtol=1e-4)
    return results


def main():
    table = []
    for size in ((2048, 32_768), (1100, 50_257)):
        for label, allocator in (("default", {}), ("keeps freed memory", common.ALLOCATOR)):
            ours, theirs = (
                one["seconds"] for one in contest(["kdjax", "torch"], *size, 9, allocator)
            )
            table.append(
                [
                    f"{size[0]} × {size[1]:,}",
                    label,
                    f"{1e3 * ours:.0f}",
                    f"{1e3 * theirs:.0f}",
                    f"{theirs / ours:.2f}×",
                ]
            )
    common.print_table(["logits", "allocator", "kdjax, ms", "torch.compile, ms", "lead"], table)

    results = contest(["plain", "fused"], 4096, 128_000, 2, {})
    table = [
        [name, f"{one['seconds']:.1f}", f"{one['gb']:.2f}", f"{one['peak']:.2f}"]
        for name, one in zip(
            ["distillation_loss", "linear_distillation_loss"], results, strict=True
        )
    ]
    common.print_table(
        ["4096 tokens × 128,000", "s", "GB beyond the inputs", "process peak, GB"], table
    )
    common.print_versions()


if __name__ == "__main__":
    measure(*sys.argv[1:]) if sys.argv[1:] else main()
