"""A package index on loopback, with stand-ins for PyTorch and CuPy, for the real pip to install from."""

import contextlib
import io
import os
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Self

from neargpu.devices.builds import Builds

_PADDING = 3_000_000  # so that pip shows its progress

_GPU = Path(__file__).with_name("gpu")
CUPY = (_GPU / "cupy" / "__init__.py").read_text()
BROKEN_CUPY = "raise RuntimeError('the driver is too old')\n"


def _wheel(name: str, version: str, files: dict[str, str]) -> bytes:
    info, content = f"{name}-{version}.dist-info", io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for path, text in files.items():
            archive.writestr(path, text)
        archive.writestr(f"{info}/padding", bytes(_PADDING if files else 0))
        archive.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(f"{info}/RECORD", "")
    return content.getvalue()


class Index(ThreadingHTTPServer):
    """While `flowing` is clear, a download crawls through its first half and then stands still."""

    daemon_threads = True

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.wheels: dict[str, bytes] = {}
        self.flowing = threading.Event()
        self.flowing.set()
        address = f"http://127.0.0.1:{self.server_port}/"
        self.variables = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": address, "PIP_CONFIG_FILE": os.devnull}
        self.variables |= {"PIP_NO_CACHE_DIR": "1", "no_proxy": "*", "NEARGPU_CONDA_CHANNEL": (_GPU / "none").as_uri()}

    def offer(self, cupy: str = CUPY) -> None:
        """The stand-in for PyTorch is a build without CUDA, so it never gives the GPU an engine."""
        torch = {"torch/__init__.py": "", "torch/version.py": "__version__ = '2.13.0'\n"}
        arrays = {"cupy/__init__.py": cupy, "cupyx.py": (_GPU / "cupyx.py").read_text()}
        pinned = (each.partition("==") for each in Builds((13, 0)).pip_arguments("arrays")[1:])
        libraries = [(name.replace("-", "_"), version.replace("*", "0"), {}) for name, _, version in pinned]
        libraries.append(("torchvision", "0.28.0", {}))
        for name, version, files in (("cupy_cuda13x", "14.0.0", arrays), ("torch", "2.13.0", torch), *libraries):
            self.wheels[f"{name}-{version}-py3-none-any.whl"] = _wheel(name, version, files)

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.flowing.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    server: Index

    def do_GET(self) -> None:
        wheel = self.server.wheels.get(self.path.strip("/"))
        body = wheel or "".join(f'<a href="{name}">{name}</a>' for name in self.server.wheels).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/zip" if wheel else "text/html")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        step = len(body) // 6 + 1
        with contextlib.suppress(ConnectionError):
            for part in range(6):
                if len(wheel or b"") > _PADDING:
                    self.server.flowing.wait(0.3 if part < 3 else None)
                self.wfile.write(body[part * step : (part + 1) * step])

    def log_message(self, *_: object) -> None:
        pass
