"""Repairs Triton-Ascend 3.2.0's CPU interpreter, and records the memory that kernels touch."""

import contextlib
import os
from unittest import mock

import ml_dtypes
import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.triton_patch.language import standard

assert os.environ.get("TRITON_INTERPRET") == "1", "make test-ascend runs these tests"

_convert_float, _patch_lang = interpreter._convert_float, interpreter._patch_lang


def _convert_to_nearest(values, source, destination, rounding):
    """The interpreter truncates to bfloat16, where compiled code rounds to nearest."""
    if destination == tl.bfloat16:
        return values.astype(ml_dtypes.bfloat16).view(np.uint16)
    if source == tl.bfloat16:
        return values.view(ml_dtypes.bfloat16).astype(np.float32)
    return _convert_float(values, source, destination, rounding)


_patched_modules = set()


def _patch_lang_once(function):
    """The interpreter would do this again at each call of a device function, which is slow."""
    if function.__module__ not in _patched_modules:
        _patched_modules.add(function.__module__)
        _patch_lang(function)
        # NumPy 2.4 no longer makes an int of an array of shape (1,).
        tl.tensor.__index__ = lambda scalar: scalar.handle.data.item()


interpreter._convert_float = _convert_to_nearest
interpreter._patch_lang = _patch_lang_once
# CPU tensors need no copy back, and torch refuses to write to an expanded one.
interpreter.GridExecutor._restore_args_dev = lambda *arguments: None
# The interpreter gives a maximum to NumPy only if it recognises the function that combines.
tl.standard._elementwise_max = standard._elementwise_max_default


@contextlib.contextmanager
def accesses():
    """Gives a list that fills with the addresses and the element size of each load and store."""
    builder, recorded = interpreter.interpreter_builder, []
    load, store = builder.create_masked_load, builder.create_masked_store

    def record(pointers, mask):
        size = pointers.get_element_ty().primitive_bitwidth // 8
        recorded.append((pointers.data[mask.data].astype(np.int64), size))

    def recorded_load(pointers, mask, *others):
        record(pointers, mask)
        return load(pointers, mask, *others)

    def recorded_store(pointers, values, mask, *others):
        record(pointers, mask)
        return store(pointers, values, mask, *others)

    with mock.patch.multiple(
        builder, create_masked_load=recorded_load, create_masked_store=recorded_store
    ):
        yield recorded
