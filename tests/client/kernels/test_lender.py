"""What a lender does with a borrower that does not use the kernel classes."""

import functools
from types import SimpleNamespace

import msgspec
import pytest
from hypothesis import given, settings

import neargpu
from neargpu.client.gpu import dispatcher_of, lease_of
from neargpu.client.kernels import kernel_classes
from neargpu.client.kernels.remote import _printable
from neargpu.protocol.lease import Call, Define, Spec
from neargpu.protocol.limits import MAX_KERNELS
from neargpu.protocol.ops import kernels as wire
from testbed.fuzz.kernels import kernel_calls
from testbed.wire import exchange

X, Y = wire.Parameter("x", "T", False, True), wire.Parameter("y", "T", False, False)
COPY = wire.Elementwise("k", (X,), (Y,), True, "", "y = x", "", "", options=())


def ask(gpu, operation, *args, inputs=(), results=()):
    define = Define(4000, "arrays", operation, [*args], {}, [*results], [])
    return exchange(lease_of(gpu), [define], Call(4000, [array._handle for array in inputs], [], 2**40))


@pytest.mark.parametrize("laptop", ["cpu"], indirect=True)
def test_a_lender_without_cuda_says_so_before_it_speaks_of_grants(laptop):
    den = laptop.lender
    with laptop.borrow() as gpu:
        cp = SimpleNamespace(**kernel_classes(lambda: dispatcher_of(gpu)))
        copy = cp.ElementwiseKernel("T x", "T y", "y = x")
        attempts = cp.RawModule(code="").compile, lambda: copy(gpu.xp.ones(1)), lambda: ask(gpu, wire.ADD, 0, COPY)
        for attempt in attempts:
            with pytest.raises(neargpu.Unsupported, match=f"need an NVIDIA GPU with CuPy.*from {den.name} is not one"):
                attempt()


def test_the_lender_checks_names_and_results_for_itself(borrower):
    changed = functools.partial(msgspec.structs.replace, COPY)
    with borrower.borrow() as gpu:
        x = gpu.xp.ones(3, "float32")
        ask(gpu, wire.ADD, 0, COPY)
        for source in (
            changed(name='k() {}\n#include "/etc/hostname"\n'),
            changed(name="k\n"),
            changed(name="__has_include"),
            changed(in_params=(wire.Parameter("x, T z", "T", False, True),)),
            changed(in_params=(wire.Parameter("x", "#", False, True),)),
            changed(in_params=(wire.Parameter("x", "object", False, True),)),
            changed(in_params=(wire.Parameter("__has_", "T", False, True),)),
        ):
            with pytest.raises(neargpu.Error, match=r"matching regex|lender's files|cannot hold dtype"):
                ask(gpu, wire.ADD, 1, source)
        for results, says in (
            ([], "2 arguments with its outputs"),
            ([Spec("float64", (3,))], "Type is mismatched"),
            ([Spec("float32", (1,))], "shape is mismatched"),
        ):
            with pytest.raises(neargpu.Error, match=says):
                ask(gpu, wire.MAP, 0, ["array"], None, 128, inputs=[x], results=results)
        with pytest.raises(neargpu.Error, match="already a kernel 0"):
            ask(gpu, wire.ADD, 0, changed(operation=""))
        with pytest.raises(neargpu.Error, match="can be set"):
            ask(gpu, wire.LOAD, 0, "k", {"file_path": 1})


def test_a_lease_holds_only_so_many_kernels(borrower):
    with borrower.borrow() as gpu:
        lease, empty = lease_of(gpu), wire.Module("", (), False, False, options=())
        for number in range(MAX_KERNELS - 1):
            exchange(lease, [Define(0, "arrays", wire.ADD, [number, empty], {}, [], []), Call(0, [], [], 0)])
        ask(gpu, wire.ADD, -1, COPY)
        copy = ["array"], None, 128
        with pytest.raises(neargpu.Unsupported, match="at most 4,096 kernels"):
            ask(gpu, wire.ADD, -2, empty)
        with pytest.raises(neargpu.Unsupported, match="at most 4,096 kernels"):  # each set of types is one too
            ask(gpu, wire.MAP, -1, *copy, inputs=[gpu.xp.ones(1)], results=[Spec("float64", (1,))])


@pytest.mark.parametrize("borrower", ["stand-in"], indirect=True)  # a driver reads past too few arguments
def test_hostile_arguments_fail_cleanly(borrower):
    outcomes = []
    with borrower.borrow() as gpu:
        lease = lease_of(gpu)

        @settings(max_examples=150)
        @given(kernel_calls())
        def call(work):
            exchange(lease, work[0])
            try:
                exchange(lease, [], work[1])
                outcomes.append("ran")
            except neargpu.Error:
                outcomes.append("refused")
            assert not lease.over

        call()
    assert outcomes.count("ran") > 20 and outcomes.count("refused") > 20


def test_a_lenders_log_cannot_act_on_a_terminal():
    assert _printable("a\x1b[2J\rb\u202e\n\t  ^") == "a [2J b\n   ^"
