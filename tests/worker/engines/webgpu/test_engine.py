"""The engine from inside: what it dispatches, what it holds, and commands that our own client would never send."""

import gc
import itertools
import threading

import numpy as np
import pytest

from neargpu.errors import OutOfMemory
from neargpu.protocol.lease import Call, Define, Fetch, Free, Spec, Synchronize, Upload
from neargpu.protocol.ops.arguments import ARRAY, DTYPE, NUMBER, TUPLE
from neargpu.protocol.ops.operations import OPERATIONS
from neargpu.protocol.ops.webgpu import COMPILE, LAUNCH, NAMES
from neargpu.worker.permit import Permit
from neargpu.worker.session import Session
from testbed.workers import lone_budget

COUNT = 2**16
LINE, NBYTES = Spec("float32", (COUNT,)), 4 * COUNT


class Driver:
    """Speaks to a session as a borrower does, a batch for each call."""

    def __init__(self, queue, *limit):
        from neargpu.worker.engines.webgpu.engine import WebGpuEngine

        budget, self._handles = lone_budget(*limit), itertools.count(1)
        self.engine = WebGpuEngine(queue, budget, Permit("den", kernels=True))
        self.session = Session(lambda name, handles: self.engine, "den", budget)

    def upload(self, value):
        self.session.execute([Upload(new := next(self._handles), "webgpu", LINE, np.full(COUNT, value, "f").tobytes())])
        return new

    def call(self, operation, inputs, numbers=(), args=None, kwargs=None, results=(LINE,), frees=()):
        args = [[ARRAY]] * len(inputs) + [[NUMBER]] * len(numbers) if args is None else args
        define = Define(0, "webgpu", operation, args, kwargs or {}, [*results], [])
        self.session.execute([define, Call(0, inputs, [*numbers], new := next(self._handles)), Free([*frees])])
        return new

    def failure(self):
        failure = self.session.answer(1, Synchronize())[0].failure
        return failure and failure.message

    def values(self, handle):
        reply, chunks = self.session.answer(1, Fetch(handle, "webgpu"))
        assert reply.failure is None
        return set(np.frombuffer(reply.data or b"".join(chunks), "f").tolist())


def test_the_lender_runs_just_what_the_borrower_is_promised(queue):
    from neargpu.worker.engines.webgpu.operations import FUNCTIONS

    assert FUNCTIONS.keys() == NAMES <= OPERATIONS.keys()


def test_only_the_workers_own_thread_polls_the_device(queue):
    driver = Driver(queue)
    assert driver.values(driver.upload(2)) == {2}
    assert not [thread for thread in threading.enumerate() if type(thread).__module__.startswith("wgpu")]


def test_a_chain_is_one_dispatch_and_its_temporaries_take_no_buffer(queue):
    driver = Driver(queue)
    latest, before = driver.upload(1), queue.dispatches
    for _ in range(10):
        latest = driver.call("add", [latest], [2.0], frees=[latest])
    assert driver.values(latest) == {21}
    assert queue.dispatches - before == 1 and driver.engine.fusion.pool.reserved() == 2 * NBYTES


def test_a_batch_is_one_submission_and_other_numbers_need_no_other_shader(queue, monkeypatch):
    driver = Driver(queue)
    line = driver.upload(0)
    define = Define(0, "webgpu", "add", [[ARRAY], [NUMBER]], {"out": [ARRAY]}, [], [1])
    driver.session.execute([define, Call(0, [line, line], [0.5], 0)])
    monkeypatch.setattr(queue, "compile", lambda *_: pytest.fail("compiled again"))
    before = queue.submissions
    driver.session.execute([Call(0, [line, line], [float(step)], 0) for step in range(50)])
    assert queue.submissions - before == 1
    assert driver.values(line) == {0.5 + sum(range(50))}


def test_arrays_that_only_a_chain_still_reads_count_against_the_limit(queue):
    driver = Driver(queue, limit := 4 * NBYTES + 1000)
    pool, sums = driver.engine.fusion.pool, []
    for value in range(2):  # each sum would keep two dropped arrays alive
        parts = [driver.upload(value), driver.upload(10)]
        sums.append(driver.call("add", parts, frees=parts))
        assert pool.reserved() <= limit
    last = [driver.upload(7), driver.upload(8)]
    assert [driver.values(each) for each in (*sums, *last)] == [{10}, {11}, {7}, {8}]
    assert pool.reserved() <= limit
    driver.call("negative", last[:1])
    assert "owner lends" in driver.failure()


def test_temporaries_count_against_the_limit(queue):
    driver = Driver(queue, 2 * NBYTES + 1000)
    driver.call("cumsum", [line := driver.upload(1)])
    assert "with its temporaries" in driver.failure()
    assert driver.values(driver.call("negative", [line])) == {-1}


def test_a_buffer_that_the_garbage_collector_frees_can_be_used_again(queue):
    driver = Driver(queue)
    cycle = [driver.engine.allocate(LINE)]
    cycle.append(cycle)
    del cycle
    gc.collect()
    assert driver.values(driver.call("ones", [], args=[COUNT])) == {1}
    assert driver.engine.fusion.pool.reserved() == NBYTES


def test_its_tables_are_bounded(queue, monkeypatch):
    from neargpu.worker.engines.webgpu import fusion, kernels
    from neargpu.worker.engines.webgpu import queue as queues

    monkeypatch.setattr(fusion, "MAX_PENDING", 4)
    monkeypatch.setattr(kernels, "MAX_KERNELS", 2)
    monkeypatch.setattr(queues, "MAX_BIND_GROUPS", 3)
    driver = Driver(queue)
    line = driver.upload(1)
    results = [driver.call("add", [line], [float(step)]) for step in range(12)]
    assert len(driver.engine.fusion._pending) == 4 and len(queue._groups) <= 3
    assert [driver.values(each) for each in results] == [{1 + step} for step in range(12)]
    for size in (1, 2, 1, 2, 3):  # the same text is compiled once
        assert driver.failure() is None
        driver.call(COMPILE, [], args=[f"@compute @workgroup_size({size}) fn main() {{}}", "main", ""])
    assert "at most 2 kernels" in driver.failure()


def test_a_chain_whose_steps_have_since_been_computed_still_fits_one_shader(queue, monkeypatch):
    driver, compile_, widest = Driver(queue), queue.compile, []
    monkeypatch.setattr(queue, "compile", lambda *args: widest.append(len(args[2]) - 1) or compile_(*args))
    line = total = driver.upload(1)
    for term in [driver.call("add", [line], [float(step)]) for step in range(12)]:
        total = driver.call("add", [total, term], frees=[total] * (total != line))
    assert driver.values(total) == {1 + sum(range(1, 13))}
    assert max(widest) <= 8


def test_a_chain_that_finds_no_room_for_its_steps_fails_alone(queue):
    driver = Driver(queue, 15 * NBYTES + 1000)
    line = total = driver.upload(1)
    for term in [driver.call("add", [line], [float(step)]) for step in range(12)]:
        total = driver.call("add", [total, term], frees=[total] * (total != line))
    driver.upload(0)
    assert "with its temporaries" in driver.failure()
    assert driver.values(line) == {1}
    assert "with its temporaries" in driver.session.answer(1, Fetch(total, "webgpu"))[0].failure.message


def test_the_workers_cpu_makes_nothing_that_the_limit_has_no_room_for(queue, monkeypatch):
    from neargpu.worker.engines.webgpu import indexing

    fusion = Driver(queue, 2 * NBYTES + 1000).engine.fusion
    monkeypatch.setattr(np, "nonzero", lambda _: pytest.fail("counted first"))
    with pytest.raises(OutOfMemory):
        indexing.nonzero(fusion, fusion.copy(True).spread((16,) * 4))


def test_heavy_work_is_cut_into_submissions_that_a_driver_will_wait_for(queue, monkeypatch):
    from neargpu.worker.engines.webgpu import products
    from neargpu.worker.engines.webgpu import queue as queues

    for module in (products, queues):
        monkeypatch.setattr(module, "MAX_LOAD", 4 * 32)
    fusion, host = Driver(queue).engine.fusion, np.arange(100 * 100, dtype="i").reshape(100, 100) % 7
    square = fusion.upload(host)
    queue.wait()
    before = queue.submissions
    product = products.matmul(fusion, square, square)  # four tiles, 32 deep at a time
    assert queue.submissions - before == 3
    assert np.array_equal(fusion.download(product), host @ host)


def test_random_bits_are_threefry(queue):
    from neargpu.worker.engines.webgpu.functions import word

    fusion = Driver(queue).engine.fusion
    halves = [fusion.step(f"i32(threefry({{0}}, {{0}}, {{0}}).{half})", "i", word(0)) for half in "xy"]
    # Random123's known answer for a key and a counter of zeros.
    assert [int(fusion.download(each).view("u4")) for each in halves] == [0x6B200159, 0x99BA4EFE]


@pytest.mark.parametrize(
    ("operation", "args", "kwargs", "says"),
    [
        ("load", ["/etc/passwd"], {}, "does not run load"),
        ("add", [[ARRAY], "1.0); } fn x() { ("], {}, "real numbers"),
        ("add", [[ARRAY]], {}, "by position"),
        ("negative", [[ARRAY]], {"kind": "f"}, "takes no argument"),
        ("negative", [[ARRAY]], {"dtype": "f32>"}, "numeric or bool"),
        ("astype", [[ARRAY], [DTYPE, "float16"]], {}, "no dtype"),
        ("sum", [[TUPLE, 1, 2]], {}, "must be an array"),
        ("getitem", [[ARRAY], [TUPLE, COUNT]], {}, "out of bounds"),
        ("reshape", [[ARRAY], [TUPLE, COUNT, 2]], {}, "cannot reshape"),
        ("ones", [3], {}, "did not predict"),
        ("random.standard_normal", [[ARRAY]], {}, "standard_normal"),
        (COMPILE, ["", "main", "x"], {}, "at most 16"),
        (LAUNCH, [], {}, "takes a kernel"),
    ],
)
def test_a_bad_template_fails_by_itself(queue, monkeypatch, operation, args, kwargs, says):
    driver = Driver(queue)
    line = driver.upload(3)
    monkeypatch.setattr(queue, "compile", lambda *_: pytest.fail("something reached the compiler"))
    driver.call(operation, [line], args=args, kwargs=kwargs)
    assert says in driver.failure()
    assert driver.values(line) == {3}
