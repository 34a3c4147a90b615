"""Finds or installs libtorch, Python packages and the cargo configuration that the scripts share."""

import fcntl
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tch-dtensor"
TORCH = "2.15.0"
CONFIG_HEADER = "# Written by scripts/environment.py.\n"


def run(*command: str | Path, cwd: Path = ROOT, env: dict[str, str] | None = None) -> None:
    """Runs a command with its output on stderr, and exits with its status if it fails."""
    status = subprocess.run(command, check=False, cwd=cwd, env=os.environ | (env or {}), stdout=sys.stderr).returncode
    if status:
        sys.exit(status)


def pip(*arguments: str | Path) -> None:
    run(sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check", *arguments)


def cached(name: str, fill: Callable[[Path], None]) -> Path:
    """A cache folder that `fill` writes once. An interrupted fill starts again."""
    folder = CACHE / name
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / ".complete").exists():
            print(f"Installing {name} into {folder}", file=sys.stderr)
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            fill(folder)
            (folder / ".complete").touch()
    return folder


def packages(name: str, *requirements: str) -> Path:
    """A folder for PYTHONPATH that holds these Python packages."""
    return cached(name, lambda folder: pip("install", "--target", folder, *requirements))


def unpack_cpu_libtorch(folder: Path, version: str) -> None:
    """Takes the headers and the CPU libraries from PyTorch's wheel, which is a CUDA build."""
    with tempfile.TemporaryDirectory(dir=CACHE) as temporary:
        downloads = Path(temporary)
        pip("download", "--no-deps", "--dest", downloads, f"torch=={version}")
        with zipfile.ZipFile(next(downloads.glob("torch-*.whl"))) as wheel:
            metadata = wheel.read(next(name for name in wheel.namelist() if name.endswith("/METADATA"))).decode()
        # libtorch_cpu links CUDA's runtime and profiler, though it calls neither.
        if toolkit := re.search(r"Requires-Dist: cuda-toolkit\[.*?\](==[\d.]+)", metadata):
            pip("download", "--dest", downloads, f"cuda-toolkit[cudart,cupti]{toolkit[1]}")
        headers = re.compile(r"torch/include/")
        libraries = re.compile(r"/lib(torch_cpu|c10|gomp|cudart|cupti|arm_compute|openblas|gfortran)[^/]*\.so[.\d]*$")
        (folder / "lib").mkdir()
        for path in downloads.glob("*.whl"):
            with zipfile.ZipFile(path) as wheel:
                for name in wheel.namelist():
                    if headers.match(name):
                        wheel.extract(name, downloads)
                    elif libraries.search(name) and "c10_cuda" not in name:
                        Path(wheel.extract(name, downloads)).rename(folder / "lib" / Path(name).name)
        (downloads / "torch/include").rename(folder / "include")
    # torch-sys links libtorch.so, which in the wheel does nothing but load the CPU and CUDA libraries.
    (folder / "lib/libtorch.so").symlink_to("libtorch_cpu.so")
    (folder / "build-version").write_text(version)


def install_libtorch(version: str) -> Path:
    if Path("/dev/nvidiactl").exists():
        return packages(f"torch-{version}", f"torch=={version}") / "torch"
    return cached(f"libtorch-{version}-cpu", lambda folder: unpack_cpu_libtorch(folder, version))


def prepare() -> None:
    """Chooses a libtorch and records it in .cargo/config.toml, so that plain cargo commands find it too."""
    for program, remedy in (("cargo", "Rust from https://rustup.rs"), (os.environ.get("CXX", "c++"), "g++ or clang")):
        if not shutil.which(program.split()[0]):
            sys.exit(f"error: {program} was not found; install {remedy}")
    if "LIBTORCH_USE_PYTORCH" in os.environ:
        return
    named = os.environ.get("LIBTORCH")
    libtorch = Path(named).resolve() if named else install_libtorch(TORCH)
    if not (libtorch / "lib/libtorch_cpu.so").exists():
        sys.exit(f"error: LIBTORCH is {libtorch}, which has no lib/libtorch_cpu.so; correct it or unset it")
    os.environ["LIBTORCH"] = str(libtorch)
    config = ROOT / ".cargo/config.toml"
    if not config.exists() or config.read_text().startswith(CONFIG_HEADER):
        config.parent.mkdir(exist_ok=True)
        config.write_text(f"{CONFIG_HEADER}[env]\nLIBTORCH = {json.dumps(str(libtorch), ensure_ascii=False)}\n")


def build_example(name: str) -> Path:
    """Compiles an example and returns its executable."""
    prepare()
    command = ["cargo", "build", "--example", name, "--message-format=json-render-diagnostics"]
    built = subprocess.run(command, check=False, cwd=ROOT, stdout=subprocess.PIPE, text=True)
    if built.returncode:
        sys.exit(built.returncode)
    return Path([path for line in built.stdout.splitlines() if (path := json.loads(line).get("executable"))][-1])
