"""Correct: JAX with a scan, convolutions, random numbers and transfers both ways."""
# expect: nothing
import os

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
import jax
import jax.numpy as jnp
import numpy as np


def loss(weights, images):
    features = jax.lax.conv(images, weights["conv"], (1, 1), "SAME").mean((2, 3))
    return (jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), features, weights["layers"])[0] ** 2).mean()


step = jax.jit(lambda w, x: jax.tree.map(lambda a, g: a - 0.01 * g, w, jax.grad(loss)(w, x)), donate_argnums=0)
weights = {"conv": jax.random.normal(jax.random.key(0), (32, 3, 3, 3)), "layers": jnp.ones((4, 32, 32)) / 32}
for _ in range(20):
    weights = step(weights, jax.device_put(np.ones((8, 3, 16, 16), np.float32)))
    seen = np.asarray(weights["conv"] + 1)
print("result: right" if np.isfinite(seen).all() else "result: WRONG")
