"""Build the wheel: the Python package, the C library, and the hooks for PyTorch.

It needs the whole repository, Rust and a C++20 compiler, but neither PyTorch nor CUDA.
"""

import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent


class BuildWithLibraries(build_py):  # type: ignore[misc, unused-ignore]
    """Puts the two shared libraries beside the modules."""

    def run(self) -> None:
        super().run()
        package = Path(self.build_lib) / "usmpool"
        with tempfile.TemporaryDirectory() as prefix:
            install = [str(ROOT / "scripts/install"), "usmpool", prefix]
            subprocess.run(install, env={**os.environ, "DESTDIR": ""}, check=True)
            shutil.copy(f"{prefix}/lib/libusmpool.so.0", package)
            command = shlex.split(os.environ.get("CXX", "c++"))
            command += ["-std=c++20", "-O2", "-Wall", "-Wextra", "-shared", "-fPIC", "-s"]
            command += ["-fvisibility=hidden", f"-I{prefix}/include", f"-L{prefix}/lib"]
            command += [*map(str, sorted(HERE.glob("native/*.cpp"))), "-lusmpool", "-ldl"]
            command += ["-Wl,-rpath,$ORIGIN", "-o", str(package / "libusmpool_torch.so")]
            subprocess.run(command, check=True)


class BinaryDistribution(Distribution):  # type: ignore[misc, unused-ignore]
    """Marks the wheel as belonging to one platform."""

    def has_ext_modules(self) -> bool:
        return True


class WheelForAnyPython(bdist_wheel):  # type: ignore[misc, unused-ignore]
    """The libraries are loaded with ctypes, so the Python version does not matter."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    distclass=BinaryDistribution,
    cmdclass={"build_py": BuildWithLibraries, "bdist_wheel": WheelForAnyPython},
)
