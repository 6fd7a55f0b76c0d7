"""These tests need a CUDA GPU, PyTorch and CuPy."""

import os

import usmpool.cupy
import usmpool.torch

usmpool.torch.install(os.environ.get("USMPOOL_TEST_CONFIG", ""))
usmpool.cupy.install(os.environ.get("USMPOOL_TEST_CONFIG", ""))
