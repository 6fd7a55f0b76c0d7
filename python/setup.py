"""Build the wheel: the Python package, the C library, and the hooks for PyTorch and CuPy.

It needs the whole repository, Rust and a C++20 compiler, but not PyTorch, CuPy or CUDA.
"""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.build_py import build_py

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target"))


def build_torch_hooks(prefix: Path, output: Path) -> None:
    """Compile the C++ functions that PyTorch calls."""
    command = shlex.split(os.environ.get("CXX", "c++"))
    command += ["-std=c++20", "-O2", "-Wall", "-Wextra", "-shared", "-fPIC", "-s"]
    command += ["-fvisibility=hidden", f"-I{prefix}/include", f"-L{prefix}/lib"]
    command += [*map(str, sorted(HERE.glob("torch-hooks/*.cpp"))), "-lusmpool", "-ldl"]
    subprocess.run([*command, "-Wl,-rpath,$ORIGIN", "-o", output], check=True)


def build_cupy_hook(prefix: Path, output: Path) -> None:
    """Compile the extension module that CuPy calls."""
    command = ["cargo", "rustc", "--release", f"--manifest-path={HERE}/cupy-hook/Cargo.toml"]
    command += [f"--target-dir={TARGET}", "--", "-Cstrip=symbols", f"-L{prefix}/lib", "-lusmpool"]
    command += ["-Clink-arg=-Wl,-rpath,$ORIGIN"]
    subprocess.run(command, env={**os.environ, "PYO3_PYTHON": sys.executable}, check=True)
    shutil.copy(TARGET / "release/libusmpool_cupy.so", output)


class BuildWithLibraries(build_py):  # type: ignore[misc, unused-ignore]
    """Puts the shared libraries beside the modules."""

    def run(self) -> None:
        super().run()
        package = Path(self.build_lib) / "usmpool"
        with tempfile.TemporaryDirectory() as prefix:
            install = [str(ROOT / "scripts/install"), "usmpool", prefix]
            subprocess.run(install, env={**os.environ, "DESTDIR": ""}, check=True)
            shutil.copy(f"{prefix}/lib/libusmpool.so.0", package)
            build_torch_hooks(Path(prefix), package / "libusmpool_torch.so")
            build_cupy_hook(Path(prefix), package / "_cupy_hook.so")


class BinaryDistribution(Distribution):  # type: ignore[misc, unused-ignore]
    """Marks the wheel as belonging to one platform."""

    def has_ext_modules(self) -> bool:
        return True


# Python without the GIL can't load a module that is built for the stable ABI.
STABLE_ABI = {} if sysconfig.get_config_var("Py_GIL_DISABLED") else {"py_limited_api": "cp310"}

setup(
    distclass=BinaryDistribution,
    cmdclass={"build_py": BuildWithLibraries},
    options={"bdist_wheel": STABLE_ABI},
)
