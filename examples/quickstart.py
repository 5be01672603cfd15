"""Trains a small video model that uses channel shuffle, temporal shift and segment pooling.

Each clip shows a handwritten digit sliding across a canvas for three to five frames, and the model
names the digit and its direction. Opposite directions pass through the same positions, so only the
order of the frames tells them apart: try --no-shift.

The digits are the UCI set by Alpaydin and Kaynak that scikit-learn ships.
"""

import argparse
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from common import Progress, at_least
from sklearn.datasets import load_digits

import jaxops
from flax_layers.linen import ChannelShuffle, SegmentPool, TemporalShift

FRAMES, DIGIT, BATCH = 5, 8, 32
CANVAS = DIGIT + FRAMES - 1


class Clips(NamedTuple):
    """Clips padded to `FRAMES` frames and laid end to end, with their labels."""

    frames: np.ndarray
    clip_ids: np.ndarray  # The clip of each frame, or -1 for padding.
    digits: np.ndarray
    directions: np.ndarray


def film(images: np.ndarray, digits: np.ndarray, rng: np.random.Generator) -> Clips:
    """Slides each image right, left, down or up, by one pixel a frame."""
    frames = np.zeros((len(images), FRAMES, CANVAS, CANVAS, 1), np.float32)
    clip_ids = np.full((len(images), FRAMES), -1, np.int32)
    directions = rng.integers(4, size=len(images))
    for clip, (image, direction) in enumerate(zip(images, directions, strict=True)):
        length, across = rng.integers(3, FRAMES + 1), rng.integers(FRAMES)
        path = rng.integers(FRAMES - length + 1) + np.arange(length)
        for time, along in enumerate(path[::-1] if direction % 2 else path):
            top, left = (across, along) if direction < 2 else (along, across)
            frames[clip, time, top : top + DIGIT, left : left + DIGIT, 0] = image
        clip_ids[clip, :length] = clip
    return Clips(frames.reshape(-1, CANVAS, CANVAS, 1), clip_ids.ravel(), digits, directions)


class Model(nn.Module):
    """Gives the logits of each clip's digit and direction."""

    shift_ratio: float
    implementation: str

    @nn.compact
    def __call__(self, clips: Clips) -> tuple[jax.Array, jax.Array]:
        x = nn.relu(nn.Conv(32, (4, 4), strides=2)(clips.frames))
        for features, strides in ((32, 2), (48, 1)):
            # The shift lets a 2-D convolution see two frames. It is causal, so the padding at the
            # end of a clip never reaches a real frame.
            x = TemporalShift(FRAMES, self.shift_ratio, causal=True)(x)
            # A convolution in two groups costs half as much; the shuffle lets the groups mix.
            x = ChannelShuffle(groups=2)(x)
            groups = [nn.Conv(features, (3, 3), strides)(group) for group in jnp.split(x, 2, -1)]
            x = nn.relu(nn.LayerNorm()(jnp.concatenate(groups, -1)))
        # Pooling gives one row a clip, whatever its length.
        pool = SegmentPool("MEAN", len(clips.digits), implementation=self.implementation)
        x = pool(x.mean(axis=(1, 2)), clips.clip_ids)
        return nn.Dense(10)(x), nn.Dense(4)(x)


def train(
    model: Model, images: np.ndarray, digits: np.ndarray, steps: int, rng: np.random.Generator
) -> Any:
    """Returns the parameters after `steps` batches of freshly filmed clips."""
    optimizer = optax.adamw(optax.cosine_decay_schedule(5e-3, steps), weight_decay=0.05)

    def loss_of(params: Any, clips: Clips) -> jax.Array:
        digit, direction = model.apply(params, clips)
        entropy = optax.softmax_cross_entropy_with_integer_labels
        return jnp.mean(entropy(digit, clips.digits) + entropy(direction, clips.directions))

    @jax.jit
    def step(params: Any, state: Any, clips: Clips) -> tuple[Any, Any, jax.Array]:
        loss, grads = jax.value_and_grad(loss_of)(params, clips)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    def batch() -> Clips:
        chosen = rng.choice(len(images), BATCH, replace=False)
        return film(images[chosen], digits[chosen], rng)

    progress = Progress(steps)
    params = jax.jit(model.init)(jax.random.key(rng.integers(2**31)), batch())
    state = optimizer.init(params)
    for _ in range(steps):
        params, state, loss = step(params, state, batch())
        progress.record(float(loss))
    return params


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--steps", type=at_least(1), default=1500, help="default: %(default)s")
    parser.add_argument("--no-shift", action="store_true", help="train without the temporal shift")
    args = parser.parse_args()

    rng = np.random.default_rng(0)
    data = load_digits()
    images, digits = data.images / 16, data.target
    held_out, seen = np.split(rng.permutation(len(images)), [len(images) // 5])
    # Asked for by name, "native" raises rather than falls back, so the last line printed is true.
    native = "native" in jaxops.available_implementations() and jax.default_backend() == "cpu"
    model = Model(0 if args.no_shift else 0.25, "native" if native else "xla")

    print(f"Training on clips of {len(seen)} handwritten digits", flush=True)
    params = train(model, images[seen], digits[seen], args.steps, rng)

    clips = film(images[held_out], digits[held_out], np.random.default_rng(1))
    digit, direction = (logits.argmax(-1) for logits in jax.jit(model.apply)(params, clips))
    print(
        f"Held-out accuracy on {len(held_out)} clips: digit {np.mean(digit == clips.digits):.1%}, "
        f"direction {np.mean(direction == clips.directions):.1%}"
    )
    print(f"Pooling ran on the {model.implementation} implementation ({jax.default_backend()})")


if __name__ == "__main__":
    main()
