"""Compiles the simulator's C++ code against the installed torch and caches the result."""

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

SOURCE_DIR = Path(__file__).with_name("csrc")
TAIL_LINES = 20  # of the compiler's output, shown if it fails


class Unavailable(RuntimeError):
    """The simulator cannot be built or used here."""


def check_platform():
    """Raises `Unavailable` unless this is Linux, with a torch that has no GPU back end."""
    if sys.platform != "linux":
        raise Unavailable(f"simacc needs Linux, not {sys.platform}")
    if torch.backends.cuda.is_built() or torch.xpu._is_compiled():
        raise Unavailable(f"simacc needs a CPU-only build of torch, not {torch.__version__}")


def compiler_arguments():
    """Returns the flags that compile and link a shared library against the installed torch."""
    abi = int(torch._C._GLIBCXX_USE_CXX11_ABI)
    arguments = ["-std=c++20", "-O0", "-shared", "-fPIC", "-w", f"-D_GLIBCXX_USE_CXX11_ABI={abi}"]
    # A wheel keeps headers and libraries in the package, conda in the prefix.
    for prefix in (Path(torch.__file__).parent, Path(sys.prefix)):
        arguments += [f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib"]
    return [*arguments, "-ltorch_cpu", "-lc10"]


def library_path():
    """Returns where the library is cached. Its name changes with the flags and the sources."""
    digest = hashlib.sha256(repr(compiler_arguments()).encode())
    for source in sorted([*SOURCE_DIR.glob("*.cpp"), *SOURCE_DIR.glob("*.h")]):
        digest.update(source.name.encode() + b"\0" + source.read_bytes())
    directory = Path(tempfile.gettempdir()) / f"simacc-build-{os.getuid()}"
    return directory / f"simacc-{torch.__version__}-{digest.hexdigest()[:16]}.so"


def build():
    """Returns the path of the shared library, compiling it unless it is cached."""
    check_platform()
    library = library_path()
    if library.exists():
        return library
    compiler = os.environ.get("CXX", "g++")
    if shutil.which(compiler) is None:
        raise Unavailable(f"simacc needs a C++20 compiler, but {compiler!r} was not found; set CXX")

    library.parent.mkdir(mode=0o700, exist_ok=True)
    # Renamed when complete, since several test processes may build at once.
    partial = library.with_suffix(f".{os.getpid()}.tmp")
    result = subprocess.run(
        [compiler, SOURCE_DIR / "simacc.cpp", "-o", partial, *compiler_arguments()],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    if result.returncode != 0:
        tail = "\n".join(result.stdout.splitlines()[-TAIL_LINES:])
        raise Unavailable(f"simacc failed to compile against torch {torch.__version__}:\n{tail}")
    partial.rename(library)
    return library
