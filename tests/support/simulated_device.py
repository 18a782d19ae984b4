"""Builds simulated_device.cpp, and makes `sim:0` and `sim:1` the accelerator of this process.

Tests reach it through the `accelerator` fixture of accelerators.py.
"""

import hashlib
import os
import subprocess
import sys
import types
from ctypes import CDLL, c_bool
from pathlib import Path

import torch

SOURCE = Path(__file__).with_suffix(".cpp")
CACHE = SOURCE.parents[2] / ".device_cache"


def build():
    """The library, compiled once for each source and version of torch."""
    digest = hashlib.sha256(SOURCE.read_bytes()).hexdigest()[:16]
    library = CACHE / f"{torch.__version__}-{digest}.so"
    if not library.exists():
        CACHE.mkdir(exist_ok=True)
        root, unfinished = Path(torch.__file__).parent, library.with_suffix(f".{os.getpid()}")
        compile = "g++", "-std=c++20", "-shared", "-fPIC", f"-I{root}/include", SOURCE
        link = f"-L{root}/lib", "-lc10", "-ltorch_cpu", "-o", unfinished
        under_conda = f"-I{sys.prefix}/include", f"-L{sys.prefix}/lib"
        subprocess.run([*compile, *under_conda, *link], check=True)
        unfinished.replace(library)
    return library


def autocast_linear(*tensors):
    dtype = torch.get_autocast_dtype("sim")
    with torch.autocast("sim", enabled=False):
        return torch.nn.functional.linear(*(t if t is None else t.to(dtype) for t in tensors))


def batch_norm(x, weight, bias, mean, variance, *options):
    """By way of the operator that declares its writes, so that they are copied back."""
    statistics = () if mean is None else (mean, variance)
    return torch._native_batch_norm_legit(x, weight, bias, *statistics, *options)


def register():
    """Cannot be undone, and must come before the process's first backward pass."""
    library = CDLL(build())
    torch.utils.rename_privateuse1_backend("sim")
    module = types.ModuleType("torch.sim")
    module.is_available = module.is_initialized = lambda: True
    module._is_in_bad_fork = lambda: False
    # Without it, torch 2.11 takes the device for unused, and its `synchronize` does nothing.
    module._lazy_init = lambda: None
    module.device_count = lambda: 2
    module.current_device = torch.accelerator.current_device_index
    module.device = lambda device: torch.accelerator.device_index(torch.device(device).index)
    module.synchronize = torch.accelerator.synchronize
    module.is_current_stream_capturing = lambda: c_bool.in_dll(library, "sim_capturing").value
    module.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
    # Its random numbers come from the CPU's generator, which torch seeds and restores anyway.
    module.manual_seed_all = module.set_rng_state = lambda *_: None
    module.get_rng_state = lambda *_: torch.empty(0, dtype=torch.uint8, device="cpu")
    torch._register_device_module("sim", module)
    rules, other_operators = (
        torch.library.Library("aten", "IMPL"),
        torch.library.Library("_", "IMPL"),
    )
    rules.impl("native_batch_norm", batch_norm, "PrivateUse1")
    rules.impl("linear", autocast_linear, "AutocastPrivateUse1")
    other_operators.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    # They last only while something holds them.
    module.libraries = rules, other_operators
    return library
