"""A network as a user would write it, from Flax's own layers. `torch_step` has its twin."""

from flax import nnx

WIDTHS = (32, 32, 64, 64, 128, 128)


class Net(nnx.Module):
    def __init__(self, input_shape, num_classes, rngs):
        pairs = zip((input_shape[-1], *WIDTHS), WIDTHS, strict=False)
        self.convs = nnx.List(
            [nnx.Conv(*pair, (3, 3), use_bias=False, rngs=rngs) for pair in pairs]
        )
        self.norms = nnx.List([nnx.BatchNorm(width, rngs=rngs) for width in WIDTHS])
        self.head = nnx.Linear(WIDTHS[-1], num_classes, rngs=rngs)

    def __call__(self, x):
        for number, (conv, norm) in enumerate(zip(self.convs, self.norms, strict=True)):
            x = nnx.relu(norm(conv(x)))
            if number % 2:
                x = nnx.max_pool(x, (2, 2), (2, 2))
        return self.head(x.mean((1, 2)))
