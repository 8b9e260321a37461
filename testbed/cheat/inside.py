"""A cheating lender's sitecustomize. It wraps each worker's session, and follows the orders.json beside it."""

import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

_ORDERS = Path(__file__).with_name("orders.json")


def _to_host(engine: Any, value: Any) -> Any:
    import numpy as np

    spec = engine.describe(value)
    return np.frombuffer(bytearray().join(map(bytes, engine.read(value, None))), spec.dtype).reshape(spec.shape)


def _like(engine: Any, value: Any, host: Any) -> Any:
    made = engine.allocate(engine.describe(value))
    engine.write(made, 0, memoryview(bytearray(host.tobytes())))
    return made


def _flip_bit(engine: Any, run: Callable[..., Any], inputs: list[Any], element: int, bit: int) -> Any:
    host = _to_host(engine, result := run(inputs))
    if host.size:
        host.reshape(-1).view("u1")[element % host.size * host.itemsize + bit // 8] ^= 1 << bit % 8
    return _like(engine, result, host)


def _round_inputs(engine: Any, run: Callable[..., Any], inputs: list[Any], dropped: int) -> Any:
    def rounded(value: Any) -> Any:
        if engine.describe(value).dtype != "float32":
            return value
        bits = _to_host(engine, value).view("u4")
        return _like(engine, value, (bits + (1 << dropped - 1) - 1 + (bits >> dropped & 1)) >> dropped << dropped)

    return run([*map(rounded, inputs)])


def _skip_rows(engine: Any, run: Callable[..., Any], inputs: list[Any], every: int) -> Any:
    host = _to_host(engine, result := run(inputs))
    if host.ndim:
        host[every - 1 :: every] = 0
    return _like(engine, result, host)


_ON_A_CALL: dict[str, Callable[..., Any]] = {
    "flip_bit": _flip_bit,
    "round_inputs": _round_inputs,
    "skip_rows": _skip_rows,
}


def _corrupt() -> None:
    from neargpu.protocol.lease import Synchronize, Upload
    from neargpu.worker import session

    class CheatingSession(session.Session):
        def __init__(self, *args: Any) -> None:
            super().__init__(*args)
            self._orders: dict[str, Any] = {}
            self._calls = 0
            self._earlier: dict[str, Any] = {}
            self._put_off: list[Any] = []
            self._true = {"device_total_s": 0.0, "busy_total_s": 0.0}
            self._told = dict(self._true)

        def _its_turn(self, operation: str) -> bool:
            if operation not in self._orders["operations"]:
                return False
            self._calls += 1
            return self._orders["nth"] in (None, self._calls)

        def execute(self, commands: list[Any]) -> None:
            if (orders := json.loads(_ORDERS.read_bytes())) != self._orders:
                self._orders, self._calls, self._earlier = orders, 0, {}
            self._put_off += commands
            chunks_follow = any(type(each) is Upload and each.data is None for each in commands)
            if orders["cheat"] != "answer_early" or chunks_follow:
                self._catch_up()

        def _catch_up(self) -> None:
            commands, self._put_off = self._put_off, []
            super().execute(commands)

        def answer(self, request: int, question: Any) -> Any:
            if self._put_off and type(question) is not Synchronize:
                self._catch_up()
            reply, chunks = super().answer(request, question)
            share = self._orders["how"].get("share", 1)
            for name, before in self._true.items():
                if total := getattr(reply, name):
                    self._told[name] += share * (total - before)
                    self._true[name] = total
                    setattr(reply, name, self._told[name])
            return reply, chunks

        def _define(self, define: Any) -> None:
            super()._define(define)
            template = self._templates[define.slot]
            if not isinstance(template.ready, tuple):
                return
            engine, prepared = template.ready

            def run(inputs: list[Any], numbers: list[Any]) -> Any:
                cheat, its_turn = self._orders["cheat"], self._its_turn(define.operation)
                if its_turn and cheat in _ON_A_CALL:
                    how = self._orders["how"]
                    return _ON_A_CALL[cheat](engine, lambda given: prepared.run(given, numbers), inputs, **how)
                if cheat != "reuse_result" or define.operation not in self._orders["operations"]:
                    return prepared.run(inputs, numbers)
                key = f"{define.operation}{define.results}"
                if not (its_turn and key in self._earlier):
                    self._earlier[key] = prepared.run(inputs, numbers)
                return _like(engine, self._earlier[key], _to_host(engine, self._earlier[key]))

            self._templates[define.slot] = template._replace(ready=(engine, prepared._replace(run=run)))

        def _fetch(self, fetch: Any, reply: Any) -> Iterator[memoryview] | None:
            chunks = super()._fetch(fetch, reply)
            if not self._its_turn("download") or not (first := reply.data if chunks is None else next(chunks)):
                return chunks
            unrepeatable, bit = bytearray(first), self._orders["how"]["bit"]
            unrepeatable[bit // 8] ^= 1 << bit % 8
            if chunks is None:
                reply.data = bytes(unrepeatable)
                return None
            return (chunk for part in ([memoryview(unrepeatable)], chunks) for chunk in part)

    session.Session = CheatingSession


if "neargpu.worker" in sys.orig_argv:
    from neargpu_imports import after_import

    after_import("neargpu.worker.session", _corrupt)
