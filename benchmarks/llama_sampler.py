"""llama.cpp's sampler chain as a peer, through its C interface."""

import ctypes
import functools
import os
import sys
from pathlib import Path

import numpy as np
from numpy.typing import NDArray


class _Candidates(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("size", ctypes.c_size_t),
        ("selected", ctypes.c_int64),
        ("sorted", ctypes.c_bool),
    )


class _ChainOptions(ctypes.Structure):
    _fields_ = (("no_perf", ctypes.c_bool),)


_CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])
_SIGNATURES = {
    "chain_init": [_ChainOptions],
    "chain_add": [ctypes.c_void_p, ctypes.c_void_p],
    "init_top_k": [ctypes.c_int32],
    "init_top_p": [ctypes.c_float, ctypes.c_size_t],
    "init_dist": [ctypes.c_uint32],
    "apply": [ctypes.c_void_p, ctypes.POINTER(_Candidates)],
}


@functools.cache
def library() -> ctypes.CDLL | None:
    """From the conda environment at LLAMA_PREFIX, or build/llama. None if it is not there."""
    prefix = os.environ.get("LLAMA_PREFIX", Path(__file__).parents[1] / "build/llama")
    path = Path(prefix) / f"lib/libllama.{'dylib' if sys.platform == 'darwin' else 'so'}"
    if not path.exists():
        return None
    llama = ctypes.CDLL(str(path))
    for name, arguments in _SIGNATURES.items():
        function = getattr(llama, f"llama_sampler_{name}")
        function.argtypes, function.restype = arguments, ctypes.c_void_p
    return llama


class Chain:
    """Draws from one row. A chain changes its candidates, so each call starts by copying them."""

    def __init__(
        self,
        llama: ctypes.CDLL,
        logits: NDArray[np.float32],
        top_k: int | None = None,
        top_p: float | None = None,
    ) -> None:
        self._apply = llama.llama_sampler_apply
        self._chain = llama.llama_sampler_chain_init(_ChainOptions(no_perf=True))
        if top_k is not None:
            llama.llama_sampler_chain_add(self._chain, llama.llama_sampler_init_top_k(top_k))
        if top_p is not None:
            llama.llama_sampler_chain_add(self._chain, llama.llama_sampler_init_top_p(top_p, 1))
        llama.llama_sampler_chain_add(self._chain, llama.llama_sampler_init_dist(0))
        self._fresh = np.zeros(len(logits), _CANDIDATE)
        self._fresh["id"], self._fresh["logit"] = np.arange(len(logits)), logits
        self._scratch = self._fresh.copy()
        self._addresses = self._scratch.ctypes.data, self._fresh.ctypes.data

    def __call__(self) -> int:
        ctypes.memmove(*self._addresses, self._fresh.nbytes)
        candidates = _Candidates(self._addresses[0], len(self._fresh), -1, False)
        self._apply(self._chain, candidates)
        chosen = candidates.data + candidates.selected * _CANDIDATE.itemsize
        return ctypes.c_int32.from_address(chosen).value
