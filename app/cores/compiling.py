"""Compiles one core: `python compiling.py COMPILER SOURCE TORCH_FOLDER TARGET`. It needs only the standard library.

A failure leaves the compiler's words beside the target, in a file that ends in .failed.
"""

import os
import subprocess
import sys
from pathlib import Path


def build(compiler: str, source: Path, torch: Path, target: Path, *options: str) -> bool:
    if sys.platform == "win32":
        return False
    import fcntl

    target.parent.mkdir(parents=True, exist_ok=True)
    partial, failed = target.with_suffix(".partial"), target.with_suffix(".failed")
    # Python's own functions are found as it loads. So are PyTorch's libraries, which are in the process by then.
    linking = ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else ["-s"]
    command = [compiler, "-std=c++20", "-O2", "-DNDEBUG", "-shared", "-fPIC", "-fvisibility=hidden", *linking, *options]
    command += ["-isystem", str(torch / "include"), str(source), "-o", str(partial), f"-L{torch / 'lib'}"]
    with target.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (target.exists() or failed.exists()):
            done = subprocess.run([*command, "-lc10", "-ltorch_cpu", "-ltorch_python"], capture_output=True)
            if done.returncode > 0:
                failed.write_bytes(done.stderr[-100_000:])
            elif done.returncode == 0:  # one that was killed is tried again
                partial.replace(target)
    return target.exists()


if __name__ == "__main__":
    if sys.platform != "win32":
        os.nice(10)
    sys.exit(not build(sys.argv[1], *map(Path, sys.argv[2:5])))  # type: ignore[arg-type]
