import chex
import jax
import numpy as np
import pytest
import torch
from torch.nn import functional as F

from experiments import torch_models
from kdjax.formats import model_folder, pytorch
from kdjax.models.predictor import Predictor
from tests import helpers
from tests.kernels.through import convolve
from tests.parity.test_training import normalised


@pytest.mark.parametrize(
    ("name", "side", "options"),
    [
        ("resnet14", 32, {}),
        ("resnet14", 18, {"shortcut": "pad"}),
        ("resnet8x4", 20, {}),
        ("wrn_16_2", 32, {}),
        ("wrn_10_1", 16, {}),
        ("resnet18", 32, {"stem": "small"}),
        ("resnet34", 70, {"stem": "imagenet"}),
        ("resnet50", 64, {"stem": "imagenet"}),
        ("mobilenet_v2", 32, {"stem": "small"}),
        ("mobilenet_v2", 70, {"stem": "imagenet"}),
        ("mlp", 5, {"hidden": [9, 7]}),
    ],
)
def test_forward_pass_and_state_dict_both_ways(name, side, options, tmp_path):
    torch.manual_seed(0)
    pixels = helpers.images(6, (side, side, 3))
    module = torch_models.build(name, **options | ({"inputs": 75} if name == "mlp" else {}))
    with torch.no_grad():
        for layer in module.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):  # give it statistics that matter
                layer.momentum = 1.0
                layer.weight.uniform_(0.5, 1)
                layer.bias.normal_(0, 0.2)
        module(normalised(helpers.images(16, (side, side, 3), seed=1)))
        torch.save(module.state_dict(), tmp_path / "theirs.pt")
        # In float32, PyTorch's own rounding would take up half of the tolerance.
        expected = module.eval().double()(normalised(pixels).double())

    blank = helpers.predictor(name, (side, side, 3), **options)
    arrays = pytorch.from_state_dict(
        pytorch.read_state_dict(tmp_path / "theirs.pt", blank.model), blank.model
    )
    ours = Predictor(blank.model, model_folder.fill(blank.model, arrays, name))
    np.testing.assert_allclose(ours(pixels), expected, atol=1e-4)

    pytorch.write_state_dict(ours.variables, tmp_path / "ours.pt")
    module.load_state_dict(torch.load(tmp_path / "ours.pt", weights_only=True))
    assert torch.equal(module(normalised(pixels).double()), expected)


@pytest.mark.parametrize(
    ("side", "inputs", "outputs", "size", "stride", "groups"),
    [
        (8, 32, 64, 3, 1, 1),
        (9, 48, 32, 3, 1, 1),
        (4, 32, 32, 3, 1, 1),
        (7, 16, 32, 3, 1, 1),
        (5, 3, 16, 3, 1, 1),
        (8, 3, 8, 3, 2, 1),
        (6, 3, 8, 3, 2, 1),
        (2, 8, 8, 3, 1, 1),
        (9, 3, 8, 7, 2, 1),
        (7, 8, 4, 1, 2, 1),
        (6, 8, 8, 3, 1, 8),
        (13, 8, 8, 3, 1, 8),
        (8, 8, 8, 3, 1, 8),
        (7, 8, 8, 3, 2, 8),
        (6, 8, 8, 3, 2, 8),
    ],
)
def test_each_form_of_convolution_and_its_gradients(side, inputs, outputs, size, stride, groups):
    torch.manual_seed(0)
    x = torch.randn(3, side, side + 3, inputs, requires_grad=True)
    kernel = torch.randn(size, size, inputs // groups, outputs, requires_grad=True)
    y = F.conv2d(
        x.movedim(-1, 1), kernel.permute(3, 2, 0, 1), None, stride, size // 2, 1, groups
    ).movedim(1, -1)
    direction = torch.randn(y.shape)
    expected = [
        tensor.detach().numpy() for tensor in (y, *torch.autograd.grad(y, (x, kernel), direction))
    ]
    settings = (
        (stride, stride),
        [(size // 2,) * 2] * 2,
        None,
        None,
        ("NHWC", "HWIO", "NHWC"),
        groups,
    )
    ours, pull_back = jax.vjp(
        lambda *both: convolve(*both, *settings), x.detach().numpy(), kernel.detach().numpy()
    )
    for found, wanted in zip([ours, *pull_back(direction.numpy())], expected, strict=True):
        chex.assert_trees_all_close(found, wanted, atol=1e-5 * np.abs(wanted).max())
