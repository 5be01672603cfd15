"""The Flax blocks of the manual and the examples, against PyTorch's and Paddle's."""

import importlib

import jax
import numpy as np
import pytest
from flax import nnx

from flax_layers.nnx import TemporalShift
from tests.vision.examples import definitions, import_example
from tests.vision.reference import normal, torch_shift

# Paddle warns in every training step of a batch norm.
pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("ignore:When training")]


def convolution(inputs, outputs, size, stride=1, groups=1):
    """A float64 convolution and a batch norm whose statistics and weights are not the defaults."""
    import torch

    conv = torch.nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    norm = torch.nn.BatchNorm2d(outputs)
    for tensor in (norm.weight, norm.running_var):
        torch.nn.init.uniform_(tensor, 0.5, 1.5)
    for tensor in (norm.bias, norm.running_mean):
        torch.nn.init.normal_(tensor, std=0.2)
    return torch.nn.Sequential(conv, norm).double().eval()


def weights(layer):
    """Returns the kernel, the norm's parameters and its statistics, as Flax holds them."""
    arrays = {name: tensor.numpy() for name, tensor in layer.state_dict().items()}
    return (
        arrays["0.weight"].transpose(2, 3, 1, 0),
        {"scale": arrays["1.weight"], "bias": arrays["1.bias"]},
        {"mean": arrays["1.running_mean"], "var": arrays["1.running_var"]},
    )


def assert_same_function(ours, theirs, shape):
    import torch

    x = normal(shape).astype(np.float64)
    out, pullback = jax.vjp(jax.jit(ours), x)
    cotangent = normal(out.shape, seed=1).astype(np.float64)
    tensor = torch.tensor(x, requires_grad=True)
    expected = theirs(tensor.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
    expected.backward(torch.tensor(cotangent))
    np.testing.assert_allclose(out, expected.detach().numpy(), atol=1e-12)
    np.testing.assert_allclose(pullback(cotangent)[0], tensor.grad.numpy(), atol=1e-12)


@pytest.mark.parametrize(("inputs", "stride"), [(12, 1), (8, 2)])
def test_the_examples_shufflenet_unit(inputs, stride, x64):
    import torch

    torch.manual_seed(0)
    left = [convolution(inputs, inputs, 3, 2, inputs), convolution(inputs, 6, 1)]
    first = convolution(6 if stride == 1 else inputs, 6, 1)
    right = [first, convolution(6, 6, 3, stride, 6), convolution(6, 6, 1)]

    def theirs(x):
        kept, x = x.chunk(2, dim=1) if stride == 1 else (left[1](left[0](x)).relu(), x)
        x = right[2](right[1](right[0](x).relu())).relu()
        return torch.nn.functional.channel_shuffle(torch.cat([kept, x], dim=1), 2)

    params, stats = {}, {}
    for index, layer in enumerate(right if stride == 1 else left + right):
        kernel, params[f"BatchNorm_{index}"], stats[f"BatchNorm_{index}"] = weights(layer)
        kind, kernel = ("Depthwise", kernel) if len(kernel) == 3 else ("Dense", kernel[0, 0])
        params[f"{kind}_{sum(name.startswith(kind) for name in params)}"] = {"kernel": kernel}

    unit = import_example("shufflenet").Unit(12, stride)
    variables = {"params": params, "batch_stats": stats}
    assert_same_function(lambda x: unit.apply(variables, x, train=False), theirs, (2, 7, 6, inputs))


@pytest.mark.parametrize(("causal", "offsets"), [(False, (1, -1)), (True, (-1,))])
def test_the_examples_tsm_block(causal, offsets, x64):
    import torch

    torch.manual_seed(0)
    first, second = convolution(10, 10, 3), convolution(10, 10, 3)

    def theirs(x):
        return (x + second(first(torch_shift(x, 3, 10 // 4, offsets)).relu())).relu()

    shift = TemporalShift(3, 1 / 4, convention="mit", causal=causal)
    block = import_example("resnet").Block(10, 10, shift, nnx.Rngs(0))
    copied = {}
    for index, layer in enumerate((first, second), start=1):
        kernel, params, stats = weights(layer)
        copied |= {f"conv{index}": {"kernel": kernel}, f"bn{index}": params | stats}
    nnx.update(block, copied)
    assert_same_function(lambda x: block(x), theirs, (6, 5, 4, 10))


def torch_shuffle_block(inputs, outputs, stride):
    """Its layers have the names and the order of torchvision's."""
    import torch

    half, relu = outputs // 2, torch.nn.ReLU()
    block = torch.nn.Module()
    left = [*convolution(inputs, inputs, 3, 2, inputs), *convolution(inputs, half, 1), relu]
    block.branch1 = torch.nn.Sequential(*left if stride > 1 else ())
    block.branch2 = torch.nn.Sequential(
        *(*convolution(inputs if stride > 1 else half, half, 1), relu),
        *(*convolution(half, half, 3, stride, half), *convolution(half, half, 1), relu),
    )

    def forward(x):
        left, right = (x, x) if stride > 1 else x.chunk(2, dim=1)
        return torch.channel_shuffle(torch.cat([block.branch1(left), block.branch2(right)], 1), 2)

    block.forward = forward
    return block


def paddle_shuffle_block(inputs, outputs, stride):
    from paddle.vision.models import shufflenetv2

    kind = shufflenetv2.InvertedResidualDS if stride > 1 else shufflenetv2.InvertedResidual
    return kind(inputs, outputs, stride)


def torch_tsm_block(inputs, outputs, stride):
    """A bottleneck whose first convolution is wrapped in the shift, as in the paper's code."""
    import torch

    width, block = outputs // 4, torch.nn.Module()
    conv, norm = convolution(inputs, width, 1)
    block.conv1, block.bn1 = torch.nn.ModuleDict({"net": conv}), norm
    block.conv2, block.bn2 = convolution(width, width, 3, stride)
    block.conv3, block.bn3 = convolution(width, outputs, 1)
    block.downsample = (
        convolution(inputs, outputs, 1, stride) if stride > 1 else torch.nn.Identity()
    )

    def forward(x):
        y = block.bn1(conv(torch_shift(x, 3, inputs // 8, (1, -1)))).relu()
        y = block.bn3(block.conv3(block.bn2(block.conv2(y)).relu()))
        return (y + block.downsample(x)).relu()

    block.forward = forward
    return block


def paddle_tsm_block(inputs, outputs, stride):
    import paddle
    from paddle.vision.models import resnet

    conv = paddle.nn.Conv2D(inputs, outputs, 1, stride, bias_attr=False)
    shortcut = paddle.nn.Sequential(conv, paddle.nn.BatchNorm2D(outputs)) if stride > 1 else None
    block = resnet.BottleneckBlock(inputs, outputs // 4, stride, shortcut)
    block.conv1.register_forward_pre_hook(
        lambda _, inputs: paddle.nn.functional.temporal_shift(inputs[0], 3, 1 / 8)
    )
    return block


def assert_loads_and_matches(block, call, theirs, library, channels, training):
    """Loads one block out of a model's weights, and compares values and gradients."""
    peer = importlib.import_module(library)
    if library == "torch":
        theirs.float()
    for seed, (name, tensor) in enumerate(theirs.state_dict().items()):
        if tensor.ndim:
            array = normal(tuple(tensor.shape), seed) / 3
            array = 1 + abs(array) if "var" in name else array
            tensor.copy_(peer.tensor(array)) if library == "torch" else tensor.set_value(array)
    weights = {f"stage.{i}.{k}": v for i in (1, 10) for k, v in theirs.state_dict().items()}
    definitions("channel-shuffle.md").load(block, weights, "stage.1.")
    for model in (block, theirs):
        model.train() if training else model.eval()

    x = normal((6, 7, 6, channels))
    out, pullback = jax.vjp(jax.jit(lambda x: call(nnx.clone(block), x)), x)
    cotangent = normal(out.shape, seed=1)
    tensor = peer.tensor(x.transpose(0, 3, 1, 2).copy(), requires_grad=True)
    expected = theirs(tensor)
    expected.backward(peer.tensor(cotangent.transpose(0, 3, 1, 2).copy()))
    for actual, wanted in ((out, expected.detach()), (*pullback(cotangent), tensor.grad)):
        np.testing.assert_allclose(actual, wanted.numpy().transpose(0, 2, 3, 1), 1e-4, 1e-4)


# Training normalises by the batch's own statistics, and so reads none of the stored ones.
shapes = pytest.mark.parametrize(
    ("inputs", "stride", "training"), [(16, 1, False), (8, 2, False), (8, 2, True)]
)


@shapes
@pytest.mark.parametrize(
    ("library", "make"), [("torch", torch_shuffle_block), ("paddle", paddle_shuffle_block)]
)
def test_the_manuals_shufflenet_block(library, make, inputs, stride, training):
    block = definitions("channel-shuffle.md").ShuffleBlock(inputs, 16, stride, nnx.Rngs(0))
    theirs = make(inputs, 16, stride)
    assert_loads_and_matches(block, type(block).__call__, theirs, library, inputs, training)


@shapes
@pytest.mark.parametrize(
    ("library", "make", "convention"),
    [("torch", torch_tsm_block, "mit"), ("paddle", paddle_tsm_block, "paddle")],
)
def test_the_manuals_tsm_block(library, make, convention, inputs, stride, training):
    def call(block, x):
        """Pads each clip of three frames with one of NaN, which the peer never sees."""
        padding = [(0, 0), (0, 1), (0, 0), (0, 0), (0, 0)]
        clips = jax.numpy.pad(x.reshape(2, 3, *x.shape[1:]), padding, constant_values=np.nan)
        out = block(clips, np.tile(np.arange(4) < 3, (2, 1)))
        return out[:, :3].reshape(6, *out.shape[2:])

    shift = TemporalShift(None, 1 / 8, "NTHWC", convention)
    block = definitions("temporal-shift.md").TSMBlock(inputs, 16, stride, shift, nnx.Rngs(0))
    assert_loads_and_matches(block, call, make(inputs, 16, stride), library, inputs, training)


def test_the_manuals_loader_refuses_another_blocks_weights():
    page = definitions("channel-shuffle.md")
    block = page.ShuffleBlock(16, 16, 1, nnx.Rngs(0))
    with pytest.raises(ValueError, match=r"branch2\.0 has shape \(1, 1, 6, 6\)"):
        page.load(block, torch_shuffle_block(12, 12, 1).float().state_dict())
    with pytest.raises(ValueError, match="shorter"):
        page.load(block, torch_shuffle_block(16, 16, 1).float().state_dict(), "stage2.")
