"""The built-in architectures, written again in PyTorch for the parity tests and the benchmarks."""

import re

from torch import nn
from torch.nn import functional as F


def conv(inputs, outputs, size, stride=1, groups=1):
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)


class Named(nn.Sequential):
    """A Sequential whose layers are given as keywords."""

    def __init__(self, **layers):
        super().__init__()
        for name, layer in layers.items():
            self.add_module(name, layer)


class MLP(Named):
    def __init__(self, num_classes=10, hidden=(20, 20), inputs=784):
        layers, widths = {"flatten": nn.Flatten()}, [inputs, *hidden]
        for number, width in enumerate(hidden, start=1):
            layers[f"fc{number}"] = nn.Linear(widths[number - 1], width)
            layers[f"hidden{number}"] = nn.ReLU(inplace=True)
        super().__init__(**layers, **{f"fc{len(widths)}": nn.Linear(widths[-1], num_classes)})


class Residual(nn.Module):
    def __init__(self, inputs, outputs, stride, bottleneck, padded):
        super().__init__()
        inner = outputs // 4 if bottleneck else outputs
        self.conv1 = conv(inputs, inner, 1) if bottleneck else conv(inputs, inner, 3, stride)
        self.conv2 = conv(inner, inner, 3, stride if bottleneck else 1)
        self.bn1, self.bn2 = nn.BatchNorm2d(inner), nn.BatchNorm2d(inner)
        self.conv3 = conv(inner, outputs, 1) if bottleneck else None
        self.bn3 = nn.BatchNorm2d(outputs) if bottleneck else None
        if stride == 1 and inputs == outputs:
            self.downsample = nn.Identity()
        elif padded:
            self.downsample = lambda x: F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, *[outputs // 4] * 2))
        else:
            self.downsample = nn.Sequential(
                conv(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs)
            )

    def forward(self, x):
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        if self.conv3:
            y = self.bn3(self.conv3(y.relu_()))
        return y.add_(self.downsample(x)).relu_()


def head(name, width, classes):
    return {
        "pool": nn.AdaptiveAvgPool2d(1),
        "pooled": nn.Flatten(),
        name: nn.Linear(width, classes),
    }


def resnet(classes, widths, blocks, bottleneck=False, shortcut="conv", stem="small"):
    first = conv(3, widths[0], 3) if stem == "small" else conv(3, widths[0], 7, 2)
    layers = {"conv1": first, "bn1": nn.BatchNorm2d(widths[0]), "stem": nn.ReLU(inplace=True)}
    if stem != "small":
        layers["maxpool"] = nn.MaxPool2d(3, 2, 1)
    for i, count in enumerate(blocks):
        plan = [(widths[i], 2 if i else 1)] + [(widths[i + 1], 1)] * (count - 1)
        layers[f"layer{i + 1}"] = nn.Sequential(
            *(
                Residual(inputs, widths[i + 1], stride, bottleneck, shortcut == "pad")
                for inputs, stride in plan
            )
        )
    return Named(**layers, **head("fc", widths[-1], classes))


class PreActivated(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.bn1, self.conv1 = nn.BatchNorm2d(inputs), conv(inputs, outputs, 3, stride)
        self.bn2, self.conv2 = nn.BatchNorm2d(outputs), conv(outputs, outputs, 3)
        self.convShortcut = None if inputs == outputs else conv(inputs, outputs, 1, stride)

    def forward(self, x):
        active = self.bn1(x).relu_()
        skipped = self.convShortcut(active) if self.convShortcut else x
        return skipped + self.conv2(self.bn2(self.conv1(active)).relu_())


def wide_resnet(classes, depth, k):
    widths, layers = [16, 16 * k, 32 * k, 64 * k], {"conv1": conv(3, 16, 3)}
    for i in range(3):
        rest = [PreActivated(widths[i + 1], widths[i + 1], 1) for _ in range((depth - 4) // 6 - 1)]
        first = PreActivated(widths[i], widths[i + 1], 2 if i else 1)
        layers[f"block{i + 1}"] = Named(layer=nn.Sequential(first, *rest))
    return Named(
        **layers, bn1=nn.BatchNorm2d(64 * k), relu=nn.ReLU(), **head("fc", 64 * k, classes)
    )


class Inverted(Named):
    def __init__(self, inputs, outputs, stride, expansion):
        wide = inputs * expansion
        convs = {"conv_pw": conv(inputs, wide, 1)} if expansion > 1 else {}
        convs["conv_dw"] = conv(wide, wide, 3, stride, wide)
        convs["conv_pwl" if expansion > 1 else "conv_pw"] = conv(wide, outputs, 1)
        layers = {}
        for number, (name, layer) in enumerate(convs.items(), start=1):
            layers |= {name: layer, f"bn{number}": nn.BatchNorm2d(layer.out_channels)}
            if number < len(convs):
                layers[f"act{number}"] = nn.ReLU6(inplace=True)
        super().__init__(**layers)
        self.residual = stride == 1 and inputs == outputs

    def forward(self, x):
        return x + super().forward(x) if self.residual else super().forward(x)


def mobilenet(classes, stem="small"):
    early, width, stages = 1 if stem == "small" else 2, 32, []
    widths, strides = (16, 24, 32, 64, 96, 160, 320), (1, early, 2, 2, 1, 2, 1)
    for outputs, count, stride in zip(widths, (1, 2, 3, 4, 3, 3, 1), strides, strict=True):
        rest = [Inverted(outputs, outputs, 1, 6) for _ in range(count - 1)]
        stages.append(nn.Sequential(Inverted(width, outputs, stride, 6 if stages else 1), *rest))
        width = outputs
    return Named(
        conv_stem=conv(3, 32, 3, early),
        bn1=nn.BatchNorm2d(32),
        stem=nn.ReLU6(inplace=True),
        blocks=nn.Sequential(*stages),
        conv_head=conv(320, 1280, 1),
        bn2=nn.BatchNorm2d(1280),
        act=nn.ReLU6(inplace=True),
        **head("classifier", 1280, classes),
    )


def build(name, num_classes=10, **options):
    """The twin of the built-in model `name`."""
    numbers = [int(number) for number in re.findall(r"\d+", name)]
    if name == "mlp":
        return MLP(num_classes, **options)
    if name == "mobilenet_v2":
        return mobilenet(num_classes, **options)
    if name.startswith("wrn"):
        return wide_resnet(num_classes, *numbers)
    if (depth := numbers[0]) in (18, 34, 50):
        widths = [64] + [(256 if depth == 50 else 64) << i for i in range(4)]
        return resnet(
            num_classes,
            widths,
            (2, 2, 2, 2) if depth == 18 else (3, 4, 6, 3),
            depth == 50,
            **options,
        )
    widths = (32, 64, 128, 256) if name.endswith("x4") else (16, 16, 32, 64)
    return resnet(num_classes, widths, [(depth - 2) // 6] * 3, **options)


def run(model, x, names=()):
    """The logits, and the outputs of the named submodules."""
    features = {}
    hooks = [
        model.get_submodule(name).register_forward_hook(
            lambda module, given, output, name=name: features.update({name: output})
        )
        for name in names
    ]
    logits = model(x)
    for hook in hooks:
        hook.remove()
    return logits, features
