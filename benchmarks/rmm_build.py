"""Builds C++ against RMM's wheels and the CUDA toolkit."""

import os
import subprocess
from importlib.util import find_spec
from pathlib import Path


def build(source: str, output: Path, *options: str) -> Path:
    roots = [Path(next(iter(spec.submodule_search_locations))) for spec in map(find_spec, ("librmm", "rapids_logger"))]
    flags = [f"-I{roots[0]}/include/rapids"]
    for root in (*roots, Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))):
        flags += [f"-I{root}/include", f"-L{root}/lib64", f"-Wl,-rpath,{root}/lib64"]
    libraries = ["-lrmm", "-lrapids_logger", "-lcudart_static", "-ldl", "-lrt", "-pthread"]
    command = ["c++", "-std=c++20", "-O2", "-DNDEBUG", *options, Path(__file__).with_name(source), "-o", output]
    subprocess.run([*command, *flags, "-Wl,--disable-new-dtags", *libraries], check=True)
    return output
