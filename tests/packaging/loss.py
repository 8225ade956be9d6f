"""A user's Python program, in an environment without torch. It leaves files for the command."""

import importlib.util

import numpy as np

import logitkit as lk

assert importlib.util.find_spec("torch") is None
logits = np.sin(np.arange(12, dtype=np.float32)).reshape(3, 4)
labels = np.array([2, -100, 1])
np.save("logits.npy", logits)
np.save("labels.npy", labels)
print(f"loss {lk.cross_entropy(logits, labels):.5f}")
