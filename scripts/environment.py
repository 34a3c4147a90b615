"""Finds or installs libtorch, Python packages and the cargo configuration that the scripts share."""

import fcntl
import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TextIO

if sys.platform != "linux" or sys.hexversion < 0x030A0000:
    sys.exit("error: the scripts need Linux and Python 3.10 or later")

ROOT = Path(__file__).resolve().parent.parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "tch-dtensor"
TORCH = "2.16.0"
# A release of tch links one version of libtorch only.
TORCH_OF_TCH = {"0.24": "2.11.0", "0.26": "2.13.0", "0.27": "2.15.0", "0.28": TORCH}
CONFIG_HEADER = "# Written by scripts/environment.py.\n"


def run(
    *command: str | Path, cwd: Path = ROOT, env: dict[str, str] | None = None, stdout: TextIO | None = None
) -> None:
    """Runs a command, by default with its output on stderr, and exits with its status if it fails."""
    status = subprocess.call(command, cwd=cwd, env=os.environ | (env or {}), stdout=stdout or sys.stderr)
    if status:
        sys.exit(status)


def output(*command: str | Path, cwd: Path = ROOT, env: dict[str, str] | None = None) -> str:
    """Runs a command and returns what it printed on stdout, or exits with its status if it fails."""
    done = subprocess.run(command, check=False, cwd=cwd, env=os.environ | (env or {}), stdout=subprocess.PIPE)
    if done.returncode:
        sys.exit(done.returncode)
    return done.stdout.decode()


def json_lines(*command: str | Path, env: dict[str, str] | None = None) -> list[dict[str, Any]]:
    return [json.loads(line) for line in output(*command, env=env).splitlines() if line.startswith("{")]


def pip(folder: Path, *arguments: str | Path) -> None:
    """Fills `folder` by pip's `download` or `install --target`, which an externally managed Python allows."""
    if not importlib.util.find_spec("pip"):
        sys.exit(f"error: {sys.executable} has no pip; install it (python3-pip on Debian, or `python3 -m ensurepip`)")
    # pip unpacks gigabytes, and /tmp may be a small part of memory. The next attempt clears what a killed one left.
    env = {"TMPDIR": str(folder), "PIP_REQUIRE_VIRTUALENV": "0", "PIP_USER": "0", "PIP_ROOT_USER_ACTION": "ignore"}
    run(sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check", *arguments, env=env)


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
    folder = f"{name}-{sys.implementation.cache_tag}"
    return cached(folder, lambda folder: pip(folder, "install", "--target", folder, *requirements))


def pytorch(version: str = TORCH) -> Path:
    """A folder for PYTHONPATH that holds all of PyTorch, with CUDA."""
    return packages(f"torch-{version}", f"torch=={version}", "numpy")


def peer(*others: str) -> tuple[str, dict[str, str]]:
    """A Python that has PyTorch and these other packages, and the variables with which to run it."""
    if python := os.environ.get("PEER_PYTHON"):
        return python, {}
    folders = [pytorch(), *(packages(name, name) for name in others)]
    return sys.executable, {"PYTHONPATH": os.pathsep.join(map(str, folders))}


def trl() -> tuple[str, dict[str, str]]:
    """As `peer`, with transformers, TRL and PEFT."""
    python, env = peer("transformers")
    if env:
        # datasets hashes its tables with dill, which fails on modules whose path lacks "site-packages".
        dependencies = packages("datasets-site-packages", "datasets", "psutil")
        # With their dependencies, these would install a second PyTorch.
        trainers = packages("trl", "--no-deps", "trl", "peft", "accelerate")
        env["PYTHONPATH"] += f"{os.pathsep}{dependencies}{os.pathsep}{trainers}"
    return python, env


def torchrun() -> list[str]:
    """The words that start torchrun, which is installed if it is missing."""
    if found := shutil.which("torchrun"):
        return [found]
    return ["env", f"PYTHONPATH={pytorch()}", sys.executable, "-m", "torch.distributed.run"]


def unpack_cpu_libtorch(folder: Path, version: str) -> None:
    """Takes the headers and the CPU libraries from PyTorch's wheel, which is a CUDA build."""
    # Inside the folder, so that the next attempt clears what a killed one left.
    with tempfile.TemporaryDirectory(dir=folder) as temporary:
        downloads = Path(temporary)
        pip(downloads, "download", "--no-deps", "--dest", downloads, f"torch=={version}")
        with zipfile.ZipFile(next(downloads.glob("torch-*.whl"))) as wheel:
            metadata = wheel.read(next(name for name in wheel.namelist() if name.endswith("/METADATA"))).decode()
        # libtorch_cpu links CUDA's runtime and profiler, though it calls neither.
        if toolkit := re.search(r"Requires-Dist: cuda-toolkit\[.*?\](==[\d.]+)", metadata):
            pip(downloads, "download", "--dest", downloads, f"cuda-toolkit[cudart,cupti]{toolkit[1]}")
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
        return pytorch(version) / "torch"
    return cached(f"libtorch-{version}-cpu", lambda folder: unpack_cpu_libtorch(folder, version))


def locked_tch() -> str:
    """The release of tch in Cargo.lock, such as 0.28."""
    return str(re.findall(r'name = "tch"\nversion = "(\d+\.\d+)', (ROOT / "Cargo.lock").read_text())[0])


def tch_for(libtorch: Path) -> str | None:
    """The release of tch that links this libtorch, whose headers give its version; None if there is none."""
    include = Path(os.environ.get("LIBTORCH_INCLUDE", libtorch)) / "include/torch"
    headers = [include / "headeronly/version.h", include / "csrc/api/include/torch/version.h"]
    text = "".join(header.read_text() for header in headers if header.exists())
    version = re.findall(r"#define TORCH_VERSION_M(?:AJOR|INOR) (\d+)", text)[:2]
    return next((tch for tch, torch in TORCH_OF_TCH.items() if torch.split(".")[:2] == version), None)


def check_libtorch(libtorch: Path) -> None:
    """Says at once what the C++ compiler would say after minutes, and less clearly."""
    lib = Path(os.environ.get("LIBTORCH_LIB", libtorch))
    if not (lib / "lib/libtorch_cpu.so").exists():
        sys.exit(f"error: {lib} has no lib/libtorch_cpu.so; correct LIBTORCH or unset it")
    tch, locked = tch_for(libtorch), locked_tch()
    if tch == locked or "LIBTORCH_BYPASS_VERSION_CHECK" in os.environ:
        return
    if tch is None:
        sys.exit(f"error: {libtorch} holds no headers of libtorch {', '.join(TORCH_OF_TCH.values())}; unset LIBTORCH")
    remedy = f"run `cargo update tch --precise {tch}.0`, or unset LIBTORCH"
    sys.exit(f"error: {libtorch} needs tch {tch}, and Cargo.lock has {locked}; {remedy}")


def require_toolchain() -> None:
    compiler = (os.environ.get("CXX") or "c++").split()[0]
    for program, remedy in (("cargo", "Rust from https://rustup.rs"), (compiler, "g++ or clang")):
        if not shutil.which(program):
            sys.exit(f"error: {program} was not found; install {remedy}")


def prepare() -> None:
    """Chooses a libtorch and records it in .cargo/config.toml, so that plain cargo commands find it too."""
    require_toolchain()
    if "LIBTORCH_USE_PYTORCH" in os.environ:
        return
    named = os.environ.get("LIBTORCH")
    # An absolute path stays as it is spelled: torch-sys compiles again whenever the variable changes.
    libtorch = os.path.join(os.getcwd(), named or install_libtorch(TORCH_OF_TCH[locked_tch()]))
    check_libtorch(Path(libtorch))
    os.environ["LIBTORCH"] = libtorch
    config = ROOT / ".cargo/config.toml"
    if not config.exists() or config.read_text().startswith(CONFIG_HEADER):
        config.parent.mkdir(exist_ok=True)
        config.write_text(f"{CONFIG_HEADER}[env]\nLIBTORCH = {json.dumps(libtorch, ensure_ascii=False)}\n")


def forget_libtorch() -> None:
    """Drops the caller's choice of libtorch, for a script that makes its own."""
    for name in [name for name in os.environ if name.startswith("LIBTORCH")] + ["LD_LIBRARY_PATH"]:
        os.environ.pop(name, None)


def mirror(root: Path, files: Iterable[Path], folder: Path) -> None:
    """Makes `folder` hold just these files of `root`. Only those that changed get a new date, which cargo goes by."""
    copies = {folder / file.relative_to(root): file for file in files if file.is_file()}
    for stale in [path for path in folder.rglob("*") if path.is_file() and path not in copies]:
        stale.unlink()
    for copy, source in copies.items():
        if not copy.exists() or copy.read_bytes() != source.read_bytes():
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, copy)


def checkout_with(tch: str, libtorch: Path, name: str) -> tuple[Path, dict[str, str]]:
    """A copy of the checkout in the cache that uses this tch, and the variables with which to build it."""
    source = CACHE / name / "source"
    listed = output("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard").split("\0")
    mirror(ROOT, (ROOT / name for name in listed), source)
    run("cargo", "update", "--quiet", "tch", "--precise", f"{tch}.0", cwd=source)
    return source, {"LIBTORCH": str(libtorch), "CARGO_TARGET_DIR": str(CACHE / name / "target")}


def executables(*arguments: str, cwd: Path = ROOT, env: dict[str, str] | None = None) -> dict[str, Path]:
    """Runs a cargo command that compiles, and returns its executables by name."""
    printed = output("cargo", *arguments, "--message-format=json-render-diagnostics", cwd=cwd, env=env)
    messages = map(json.loads, printed.splitlines())
    return {message["target"]["name"]: Path(message["executable"]) for message in messages if message.get("executable")}


def build(*arguments: str) -> dict[str, Path]:
    """As `executables`, with libtorch set up first."""
    prepare()
    return executables(*arguments)


def build_example(name: str) -> Path:
    """Compiles an example and returns its executable."""
    return build("build", "--example", name)[name]
