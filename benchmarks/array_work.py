"""The array steps that benchmarks/speed.py times, by each way of reaching a device. Each checks its own results.

    python -m benchmarks.array_work WAY DEVICE [HOST PORT]

Each line of input names a step and a count, and each line of output is JSON with its seconds.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

WAY, DEVICE, *PLACE = sys.argv[1:] if __name__ == "__main__" else ("", "")


class Way(NamedTuple):
    put: Callable[[Any], Any]  # returns once the array is there
    get: Callable[[Any], Any]
    add_one: Callable[[Any], Any] = lambda x: x + 1


def _local() -> Way:
    xp = import_module("numpy" if DEVICE == "cpu" else "cupy")
    return Way(xp.array, np.array if DEVICE == "cpu" else xp.asnumpy)


def _neargpu() -> Way:
    import neargpu

    gpu = neargpu.borrow()
    return Way(lambda host: (gpu.xp.asarray(host), gpu.synchronize())[0], lambda x: x.get())


def _rpyc() -> Way:
    """Arrays go by number, which is twenty times quicker than RPyC's own references. Its compression is off."""
    import rpyc

    rpyc.core.channel.Channel.COMPRESSION_THRESHOLD = 2**62
    config = {"allow_all_attrs": True, "sync_request_timeout": 300}
    if WAY == "rpyc server":
        here, held = _local(), {}

        class Arrays(rpyc.Service):
            def exposed_put(self, data: bytes) -> int:
                held[0] = here.put(np.frombuffer(data, np.float32))
                return 0

            def exposed_add_one(self, number: int) -> int:
                held[number + 1] = held.pop(number) + 1
                return number + 1

            def exposed_get(self, number: int) -> bytes:
                return bytes(here.get(held[number]).data)

        options = {"hostname": PLACE[0], "port": int(PLACE[1]), "auto_register": False, "protocol_config": config}
        server = rpyc.ThreadedServer(Arrays, **options)
        server._listen()
        print(flush=True)
        server.start()
    root = rpyc.connect(PLACE[0], int(PLACE[1]), config=config).root
    put, get = root.put, root.get
    return Way(lambda host: put(host.tobytes()), lambda x: np.frombuffer(get(x), np.float32), root.add_one)


def rpc_put(tensor: Any, device: str) -> Any:
    return tensor.to(device)


def rpc_add_one(x: Any) -> Any:
    return x.local_value() + 1


def rpc_get(x: Any) -> Any:
    return x.local_value().cpu()


def _torch_rpc() -> Way:
    """It has no TLS. Operations are sent without waiting, and shared memory is off."""
    import torch
    from torch.distributed import rpc

    from . import array_work as shared  # the name under which the other side finds these functions

    options = rpc.TensorPipeRpcBackendOptions(
        init_method=f"file://{PLACE[0]}", rpc_timeout=300, _transports=["uv"], _channels=["basic"]
    )
    serving = WAY == "torch rpc server"
    rpc.init_rpc("lender" if serving else "borrower", rank=int(serving), world_size=2, rpc_backend_options=options)
    if serving:
        sys.stdin.read()

    def put(host: Any) -> Any:
        x = rpc.remote("lender", shared.rpc_put, (torch.from_numpy(host), DEVICE))
        x._get_future().wait()
        return x

    def get(x: Any) -> Any:
        return rpc.rpc_sync("lender", shared.rpc_get, (x,)).numpy()

    return Way(put, get, lambda x: rpc.remote("lender", shared.rpc_add_one, (x,)))


def _timed(work: Callable[[], Any]) -> tuple[float, Any]:
    started = time.perf_counter()
    result = work()
    return time.perf_counter() - started, result


def _on_a_device(way: Way) -> dict[str, Callable[[int], float]]:
    def wait(count: int) -> float:
        x = way.put(np.full(1, 7, np.float32))
        seconds, results = zip(*(_timed(lambda: way.get(x)) for _ in range(count)), strict=True)
        assert all(result[0] == 7 for result in results)
        return float(statistics.median(seconds))

    def chain(count: int) -> float:
        def work(x: Any) -> Any:
            for _ in range(count):
                x = way.add_one(x)
            return way.get(x)

        zeros = way.put(np.zeros(16, np.float32))
        seconds, result = _timed(lambda: work(zeros))
        assert (result == count).all()
        return seconds / count

    def both_ways(size: int) -> tuple[float, float]:
        host = np.random.default_rng().random(size // 4, np.float32)
        up_s, x = _timed(lambda: way.put(host))
        down_s, back = _timed(lambda: way.get(x))
        assert np.array_equal(back, host)
        return up_s, down_s

    return {
        "wait": wait,
        "chain": chain,
        "up": lambda size: both_ways(size)[0],
        "down": lambda size: both_ways(size)[1],
    }


def _on_the_wire() -> dict[str, Callable[[int], float]]:
    from .floor import RawTls

    floor = RawTls(int(PLACE[1]), PLACE[0])
    return {
        "wait": lambda count: statistics.median(floor.exchange() for _ in range(count)),
        "up": lambda size: floor.exchange(up=size),
        "down": lambda size: floor.exchange(down=size),
    }


def main() -> None:
    ways = {"native": _local, "NearGPU": _neargpu, "rpyc": _rpyc, "torch rpc": _torch_rpc}
    steps = _on_the_wire() if WAY == "tls" else _on_a_device(ways[WAY.removesuffix(" server")]())
    for line in sys.stdin:
        name, count = json.loads(line)
        print(json.dumps({"seconds": steps[name](count)}), flush=True)


if __name__ == "__main__":
    main()
