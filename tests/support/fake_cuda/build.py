"""Compiles the libraries, with an empty function for every other symbol that torch imports."""

import importlib.util
import re
import shutil
import subprocess
from pathlib import Path

_HERE = Path(__file__).parent
_REAL = (
    r".*GetErrorString|.*GetErrorName|.*GetLastErrorString|ncclGetLastError|.*GetVersion|cudnnGet(Cudart.*|Property)"
)
_PRODUCTS = r"cublas\w*[gG]emm\w*|cublasLtMatmul|cudnnBackendExecute"
_HANDLES = r"cublas(Lt)?Create\w*|cublasLt\w*Create|cudnnCreate\w*"


def _package(name):
    spec = importlib.util.find_spec(name)
    return Path(next(iter(spec.submodule_search_locations))) if spec else Path("/nonexistent")


def _headers():
    return [_package("nvidia") / "cu13/include", _package("triton") / "backends/nvidia/include"]


def obstacle():
    """Why the libraries can't be built here, or None."""
    if not (_package("torch") / "lib/libtorch_cuda.so").exists() or not all(map(Path.exists, _headers())):
        return "needs a build of torch for CUDA 13"
    return None if shutil.which("cc") and shutil.which("nm") else "needs a C compiler"


def _imported_symbols():
    command = ["nm", "--dynamic", "--undefined-only", *(_package("torch") / "lib").glob("*.so")]
    return set(re.findall(r" U (\w+)", subprocess.run(command, capture_output=True, text=True, check=True).stdout))


def _compile(source, symbols, target):
    written = source.read_text()
    lines = ["int fake_nothing() { return 0; }", "int fake_matmul(), fake_handle();"]
    for name in sorted(symbols):
        if not re.fullmatch(_REAL, name):
            body = "fake_matmul()" if re.fullmatch(_PRODUCTS, name) else "0"
            body = "fake_handle(first)" if re.fullmatch(_HANDLES, name) else body
            lines.append(f"__attribute__((weak)) int {name}(void *first) {{ return {body}; }}")
    (rest := target.with_suffix(".c")).write_text("\n".join(lines))
    includes = [f"-I{folder}" for folder in _headers()] if "cuda_runtime_api.h" in written else []
    options = ["-shared", "-fPIC", "-w", "-std=gnu11", f"-Wl,-soname,{target.name}", *includes]
    subprocess.run(["cc", *options, source, rest, "-o", target], check=True)


def build(folder):
    """The variables with which a new process runs on them."""
    symbols = _imported_symbols()
    runtime = {name for name in symbols if re.match(r"(__)?cuda[A-Z]|cublas|cudnn|nccl", name)}
    _compile(_HERE / "libraries.c", runtime, folder / "libfake.so")
    _compile(
        _HERE / "driver.c", {name for name in symbols if re.match(r"cu(?!File)[A-Z]", name)}, folder / "libcuda.so.1"
    )
    return {"LD_PRELOAD": f"{folder / 'libfake.so'} {folder / 'libcuda.so.1'}"}
