"""The named losses in JAX."""

import jax
import jax.numpy as jnp

from ..losses import LossSpec, LossTerm, class_axis


def built_in_loss(loss: LossSpec, output: jax.Array, label: jax.Array) -> LossTerm:
    output = output.astype(jnp.float32)
    if loss.function == "mse":
        return LossTerm(jnp.mean(jnp.square(output - label)), output.size, {})
    axis, ignored = class_axis(label.shape, output.shape, -1), loss.ignore_label
    logs = jax.nn.log_softmax(output, axis)
    if label.shape == output.shape:
        losses, ignored = -(label * logs).sum(axis), None
    else:
        # Unlike a product with the one-hot label, this is not upset by a logit of minus infinity.
        chosen = jax.nn.one_hot(label.astype(int), output.shape[axis], dtype=bool, axis=axis)
        losses = -jnp.where(chosen, logs, 0).sum(axis)
    if smoothing := loss.label_smoothing:
        losses = (1 - smoothing) * losses - smoothing * logs.mean(axis)
    if ignored is None:
        return LossTerm(losses.mean(), losses.size, {})
    counts = label != ignored
    count = counts.sum()
    return LossTerm(jnp.where(counts, losses, 0).sum() / jnp.maximum(count, 1), count, {})
