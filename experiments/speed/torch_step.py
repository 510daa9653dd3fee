"""PyTorch's time for a step: channels last, a fused optimizer, and a batch that is ready."""

import importlib
import json
import statistics
import sys
import time

import safetensors.torch
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

from experiments import torch_models

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LAYOUT = {"device": DEVICE, "memory_format": torch.channels_last}
PAIRS = {"blocks.2": "layer2", "blocks.4": "layer3"}
torch.backends.cudnn.benchmark = True
torch.set_float32_matmul_precision("high")


def compiled(function, style):
    mode = "reduce-overhead" if DEVICE == "cuda" else None  # CUDA graphs
    return torch.compile(function, mode=mode) if style == "compiled" else function


def frozen(model, style):
    """Inference. When compiled, its batch norms are folded and its weights laid out once."""
    if style == "compiled":
        importlib.import_module("torch._inductor.config").freezing = True
    return torch.no_grad()(compiled(model, style))


def objective(logits, teacher_logits, labels, hard=0.5, temperature=4):
    targets = F.softmax(teacher_logits / temperature, 1)
    soft = F.kl_div(F.log_softmax(logits / temperature, 1), targets, reduction="batchmean")
    return hard * F.cross_entropy(logits, labels) + (1 - hard) * temperature**2 * soft


def forward_flops(model, x):
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        model(x)
    return counter.get_total_flops()


def own_cnn(widths=(32, 32, 64, 64, 128, 128)):
    layers = []
    for number, pair in enumerate(zip((3, *widths), widths, strict=False)):
        layers += [nn.Conv2d(*pair, 3, padding=1, bias=False), nn.BatchNorm2d(pair[1]), nn.ReLU()]
        layers += [nn.MaxPool2d(2)] * (number % 2)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], 10))


def build(name, side, hidden=(), dropout=0):
    if ":" in name:
        return own_cnn().to(**LAYOUT)
    if name.startswith(("mobilenetv3", "efficientnet")):
        return importlib.import_module("timm").create_model(name, num_classes=10).to(**LAYOUT)
    if name != "mlp":
        stem = {"stem": "imagenet"} if side > 64 else {}
        return torch_models.build(name, **stem).to(**LAYOUT)
    layers = []
    for layer in torch_models.build(name, hidden=hidden):
        layers += [layer] + [nn.Dropout(dropout)] * (dropout > 0 and isinstance(layer, nn.ReLU))
    return nn.Sequential(*layers).to(DEVICE)


def measure(style, student, teacher, batch, steps, side, hidden, dropout, features, **_):
    student = build(student, side, hidden, dropout)
    teacher = teacher and build(teacher, side).eval()
    x = torch.randn(batch, 1 if hidden else 3, side, side).to(**LAYOUT)
    y, cached = torch.randint(10, (batch,)).to(DEVICE), torch.randn(batch, 10).to(DEVICE)
    flops = 3 * forward_flops(student, x)  # an MLP's inputs need no gradient
    flops += forward_flops(teacher, x) if teacher else -2 * x.numel() * sum(hidden[:1])

    projections = nn.ModuleList([nn.Conv2d(32, 128, 1), nn.Conv2d(96, 256, 1)] * features)
    parameters = [*student.parameters(), *projections.to(**LAYOUT).parameters()]
    if teacher:
        optimizer = torch.optim.SGD(parameters, 1e-3, 0.9, fused=True)
    else:
        optimizer = torch.optim.AdamW(parameters, fused=True)
    found = {}
    for model, names in ((student, PAIRS.keys()), (teacher, PAIRS.values())):
        for name in names if features else ():
            model.get_submodule(name).register_forward_hook(
                lambda module, given, output, name=name: found.update({name: output})
            )

    def loss(x, targets):
        if dropout:
            return F.cross_entropy(student(x), y)
        total = objective(student(x), targets, y)
        for project, (ours, theirs) in zip(projections, PAIRS.items(), strict=False):
            total += F.mse_loss(F.normalize(project(found[ours])), F.normalize(found[theirs]))
        return total

    loss, teach = compiled(loss, style), frozen(teacher, style) if teacher else lambda _: cached

    def run(steps):
        started = time.perf_counter()
        for _ in range(steps):
            torch.compiler.cudagraph_mark_step_begin()
            optimizer.zero_grad()
            (total := loss(x, teach(x).clone())).backward()
            optimizer.step()
        total.item()
        return (time.perf_counter() - started) / steps

    first = run(1)
    seconds = statistics.median(run(max(steps // 3, 2)) for _ in range(5 if hidden else 3))
    facts = {"seconds": seconds, "flops": flops}
    facts["device_gb"] = DEVICE == "cuda" and torch.cuda.max_memory_allocated() / 2**30
    return facts | ({"compiling": first - seconds} if style == "compiled" else {})


def save(model, path, side=32):
    """Writes weights that kdjax can read without PyTorch."""
    tensors = build(model, side).state_dict()
    safetensors.torch.save_file({k: v.contiguous() for k, v in tensors.items()}, path)
    return {}


if __name__ == "__main__":
    given = json.loads(sys.argv[1])
    print(json.dumps(measure(**given) if "style" in given else save(**given)))
