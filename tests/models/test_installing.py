"""`neargpu install` against a channel on this machine, whose llama-server only describes itself."""

import functools
import hashlib
import io
import json
import sys
import tarfile
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
import rattler

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="its stand-in is a shell script")

STAND_IN = b"#!/bin/sh\necho --threads-http --list-devices --no-mmap\n"


def publish(sha256=None):
    about = {"name": "llama.cpp", "version": "1", "build": "cpu_0", "build_number": 0, "depends": []}
    paths = {"paths_version": 1, "paths": [{"_path": "bin/llama-server", "path_type": "hardlink"}]}
    files = {"info/index.json": json.dumps(about).encode(), "info/paths.json": json.dumps(paths).encode()}
    with tarfile.open(fileobj=(package := io.BytesIO()), mode="w:bz2") as archive:
        for name, content in (files | {"bin/llama-server": STAND_IN}).items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(content), 0o755
            archive.addfile(entry, io.BytesIO(content))
    name, content = "llama.cpp-1-cpu_0.tar.bz2", package.getvalue()
    about |= {"sha256": hashlib.sha256(content).hexdigest() if sha256 is None else sha256, "size": len(content)}
    listed = {name: {key: value for key, value in about.items() if value != ""}}
    return {f"{rattler.Subdir.current()}/{name}": content} | {
        f"{folder}/repodata.json": json.dumps({"packages": packages}).encode()
        for folder, packages in ((rattler.Subdir.current(), listed), ("noarch", {}))
    }


def test_it_is_installed_only_with_the_right_checksum(machine, tmp_path):
    def offer(**how):
        for name, content in publish(**how).items():
            (path := tmp_path / "channel" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)

    with ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(SimpleHTTPRequestHandler, directory=tmp_path)
    ) as mirror:
        threading.Thread(target=mirror.serve_forever, args=(0.05,), daemon=True).start()
        den = machine("den", start=False)
        den.variables |= {"NEARGPU_CONDA_CHANNEL": f"http://127.0.0.1:{mirror.server_port}/channel", "no_proxy": "*"}
        den.start()
        for sha256, words in (("0" * 64, "Installing llama.cpp failed"), ("", "has no checksum")):
            offer(sha256=sha256)
            assert words in den.attempt("install").stderr
            assert not any(den.home.glob("engines/*")) and den.json("settings")["llama_server"] is None
        offer()
        assert "llama.cpp." in den.cli("install", "--only", "Llama.cpp")
        mirror.shutdown()
    den.stop()
    assert "llama" in den.start().json("gpus")[0]["engines"] and "It has its engines" in den.attempt("install").stderr
    next(den.home.glob("engines/*/bin/llama-server")).unlink()
    den.stop()
    assert "There is no llama-server at" in den.start().cli("gpus")
