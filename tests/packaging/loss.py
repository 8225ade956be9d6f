"""A user's Python program, in an environment without torch. It leaves files for the command."""

import importlib.util

import numpy as np

import logitkit as lk

assert importlib.util.find_spec("torch") is None
logits = np.sin(np.arange(12, dtype=np.float32)).reshape(3, 4)
labels = np.array([2, -100, 1])
np.save("logits.npy", logits)
np.save("labels.npy", labels)
loss = lk.cross_entropy(logits, labels)
print(f"loss {loss:.5f}")
assert abs(loss - 1.12823) < 1e-5

# These cross between the extension and Python in other ways: an argument that Python converts, a
# matmul that NumPy lends, and an exception.
assert lk.cross_entropy(logits, labels.tolist()) == loss
assert abs(lk.linear_cross_entropy(logits, np.eye(4, dtype=np.float32), labels) - loss) < 1e-6
try:
    lk.cross_entropy(logits, labels + 2)
except lk.IndexError as error:
    assert "target[0] is 4" in str(error)
else:
    raise AssertionError("a bad label was accepted")
