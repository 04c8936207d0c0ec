"""Compiles the gate for the installed PyTorch, once.

PyTorch has no stable interface for this kind of kernel, so a binary serves one PyTorch release. It cannot be
built by `pip install`, whose isolated environment may hold another PyTorch.

`python -m teraio_lightning.gate.build DIRECTORY [FLAGS]` builds it ahead of time. A binary in this package's
own directory is used in place of the cache's, so a wheel can carry one to a machine without a compiler.
"""

from __future__ import annotations

import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import platformdirs
import torch
from filelock import FileLock

from teraio_lightning.errors import ConfigError

SOURCES = Path(__file__).parent
_TORCH = Path(torch.__file__).parent
_FLAGS = ("-std=c++20", "-O2", "-DNDEBUG", "-shared", "-fPIC", "-fvisibility=hidden", "-Wall")
_HASH_SIZE = hashlib.sha256().digest_size
_ALLOCATOR_BEGINS = (
    r"class CUDAAllocator : public DeviceAllocator { public: virtual void\* raw_alloc\(size_t \w+\) = 0; "
    r"virtual void\* raw_alloc_with_stream\(size_t \w+, cudaStream_t \w+\) = 0;"
)
_HOW_TO_INSTALL = (
    "Install g++ 10 or later with `sudo apt install g++` (Debian, Ubuntu, WSL), `sudo dnf install gcc-c++` "
    "(Fedora) or `conda install -c conda-forge cxx-compiler`, or name another compiler in CXX."
)


def file_name() -> str:
    sources = [path.read_bytes() for path in sorted([*SOURCES.glob("*.h"), *SOURCES.glob("*.cpp")])]
    digest = hashlib.sha256(repr((sources, _FLAGS, torch.version.git_version)).encode()).hexdigest()
    release = torch.version.__version__.partition("+")[0]  # its CPU and CUDA builds can share the binary
    return f"gate-torch{release}-{platform.machine()}-{digest[:12]}.so"


def is_whole(binary: Path) -> bool:
    """Loading one that a power cut or a full disk has damaged would crash. So each ends with its own hash."""
    try:
        contents = binary.read_bytes()
    except OSError:
        return False
    return hashlib.sha256(contents[:-_HASH_SIZE]).digest() == contents[-_HASH_SIZE:]


def find_or_build() -> Path:
    if is_whole(carried := SOURCES / file_name()):
        return carried
    if is_whole(target := platformdirs.user_cache_path("teraio") / "gate" / carried.name):
        return target
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(target.with_suffix(".lock")).acquire()  # so that the ranks of a job build it once
    except OSError:  # no writable home, as in many containers
        return build(Path(tempfile.mkdtemp(prefix="teraio-gate-")) / target.name)
    with lock:
        return target if is_whole(target) else build(target)


def build(target: Path, flags: Sequence[str] = ()) -> Path:
    compiler = shlex.split(os.environ.get("CXX", "")) or ["g++" if shutil.which("g++") else "c++"]
    if not shutil.which(compiler[0]):
        raise ConfigError(
            f"teraio needs a C++ compiler once, and there is no {compiler[0]}. {_HOW_TO_INSTALL}"
        )
    _check_the_allocators_interface()
    print(f"teraio: compiling the gate for PyTorch {torch.__version__}, once", file=sys.stderr, flush=True)
    partial = target.with_suffix(".partial")
    command = [*compiler, *_FLAGS, *flags, f"-isystem{_TORCH}/include", f"{SOURCES}/gate.cpp", f"-o{partial}"]
    done = subprocess.run(
        [*command, f"-L{_TORCH}/lib", "-lc10", "-ltorch_cpu"], capture_output=True, text=True
    )
    if done.returncode:
        raise ConfigError(
            f"{compiler[0]} could not compile teraio's gate. {_HOW_TO_INSTALL}\n{done.stderr[-2000:]}"
        )
    try:
        contents = partial.read_bytes()
        partial.write_bytes(contents + hashlib.sha256(contents).digest())
        return partial.replace(target)
    except OSError as error:
        raise ConfigError(
            f"Cannot write {target}: {error.strerror}. Make room there, or remove it."
        ) from None


def _check_the_allocators_interface() -> None:
    """allocation.h declares the first two functions of `CUDAAllocator`, whose own header needs CUDA's."""
    header = (_TORCH / "include/c10/cuda/CUDACachingAllocator.h").read_text()
    if not re.search(_ALLOCATOR_BEGINS, " ".join(re.sub("//.*", "", header).split())):
        raise ConfigError(
            f"The CUDA allocator of PyTorch {torch.__version__} has an interface that teraio does not know. "
            "Upgrade teraio, or use an earlier PyTorch."
        )


if __name__ == "__main__":
    print(build(Path(sys.argv[1]) / file_name(), sys.argv[2:]))
