"""`torch.cuda` and `torch.accelerator`, generators, events, streams and global settings."""

import copy
import time

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import neargpu
from testbed.machine import until

pytestmark = pytest.mark.usefixtures("cuda")


def test_the_device_is_described_as_the_lender_describes_it(borrower, on_cpu_lender, cuda):
    (lent,) = borrower.lender.json("status")["shared"]
    facts = torch.cuda.get_device_properties(cuda)
    assert torch.cuda.is_available() and torch.cuda.device_count() == torch.accelerator.device_count() == 1
    assert torch.cuda.get_device_name() == facts.name == lent["name"]
    assert facts.total_memory == pytest.approx(lent["memory_total"] / (2 if on_cpu_lender else 1), rel=0.05)
    assert (torch.cuda.get_device_capability() == (0, 0)) == on_cpu_lender
    assert torch.accelerator.current_accelerator().type == "cuda" and torch.accelerator.current_device_index() == 0
    assert torch.get_device_module() is torch.cuda and torch.cuda.is_initialized()
    with pytest.raises(RuntimeError, match=r"no cuda:1.*neargpu attach"):
        torch.ones(1).to("cuda:1")


@pytest.mark.parametrize("module", [torch.cuda, torch.accelerator], ids=["cuda", "accelerator"])
def test_memory_figures_follow_the_tensors(module):
    module.empty_cache()
    module.reset_peak_memory_stats()
    before = module.memory_allocated()
    torch.ones(1 << 22, device="cuda")
    module.synchronize()
    assert module.memory_allocated() == before and module.max_memory_allocated() == before + (1 << 24)
    assert module.max_memory_reserved() >= module.max_memory_allocated()
    free, total = torch.cuda.mem_get_info() if module is torch.cuda else module.get_memory_info()
    assert 0 < free <= total == torch.cuda.get_device_properties().total_memory


def test_the_calls_that_comfyui_makes_are_answered(on_cpu_lender):
    device, host = torch.device(torch.cuda.current_device()), torch.ones(4)
    statistics = torch.cuda.memory_stats(device)
    assert statistics["reserved_bytes.all.current"] >= statistics["active_bytes.all.current"] >= 0
    assert torch.cuda.mem_get_info(device)[0] > 0 and not torch.cuda.get_device_properties(device).is_integrated
    assert torch.cuda.get_allocator_backend() == "native" and torch.cuda.ipc_collect() is None
    assert torch.cuda.cudart().cudaHostRegister(host.data_ptr(), host.nbytes, 1) == 0
    assert on_cpu_lender or torch.version.cuda
    side = torch.cuda.Stream(device=device, priority=0)
    assert len({side, torch.cuda.current_stream(), torch.cuda.current_stream(device)}) == 2
    side.wait_stream(torch.cuda.current_stream())
    with side:
        there = host.to(device, non_blocking=True)
        there.record_stream(side)
    torch.cuda.current_stream().wait_event(side.record_event())
    assert there.sum().item() == 4


def test_the_current_stream_follows_its_context():
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        assert torch.cuda.current_stream() == torch.accelerator.current_stream() == side
    assert torch.cuda.current_stream() == torch.cuda.default_stream() != side and side.query()


@pytest.mark.parametrize("kind", [lambda: torch.cuda.Event, lambda: torch.Event], ids=["cuda", "generic"])
def test_events_time_the_device_and_not_the_script(kind):
    start, end = kind()(enable_timing=True), kind()(enable_timing=True)
    matrix = torch.randn(700, 700, device="cuda")
    torch.cuda.synchronize()
    began, busy_before = time.perf_counter(), neargpu.report().device_busy_s
    start.record()
    for _ in range(10):
        matrix @ matrix
    end.record()
    end.synchronize()
    wall_s, busy_s = time.perf_counter() - began, neargpu.report().device_busy_s - busy_before
    assert 0.5 * busy_s < start.elapsed_time(end) / 1000 < wall_s and isinstance(end, torch.Event)
    with pytest.raises(RuntimeError, match="enable_timing"):
        torch.cuda.Event().elapsed_time(end)


def test_seeds_and_states_repeat_and_generators_are_independent():
    def draw(generator=None):
        return torch.randn(3, device="cuda", generator=generator).tolist()

    torch.manual_seed(5)
    state, first = torch.cuda.get_rng_state(), draw()
    own = torch.Generator("cuda").manual_seed(5)
    twin = copy.deepcopy(own)
    assert draw(own) == first == draw(twin) != draw(own)
    assert own.device.type == "cuda" and isinstance(own, torch.Generator) and own.initial_seed() == 5
    torch.cuda.random.set_rng_state(state)
    with torch.random.fork_rng():
        assert draw() == first
    assert draw() == first != draw()
    torch.cuda.random.manual_seed_all(5)
    assert draw() == first and torch.cuda.initial_seed() == 5
    assert torch.ones(9, device="cuda").multinomial(9, generator=own).sort()[0].tolist() == list(range(9))
    with pytest.raises(RuntimeError, match="Expected a 'cuda' device type for generator"):
        draw(torch.Generator())


def test_the_device_and_the_host_draw_unrelated_numbers_from_one_seed():
    def correlation(first, second):
        return abs(torch.stack([first, second.cpu()]).corrcoef()[0, 1].item())

    for seed in (0, 42, 2**63 + 5):
        torch.manual_seed(seed)
        assert correlation(torch.randn(10_000), torch.randn(10_000, device="cuda")) < 0.05
        assert torch.cuda.initial_seed() == seed
    unseeded = [torch.rand(10_000, device=place, generator=torch.Generator(place)) for place in ("cpu", "cuda")]
    assert correlation(*unseeded) < 0.05
    assert torch.Generator("cuda").initial_seed() == torch.Generator().initial_seed()


@pytest.mark.parametrize("default", [False, True])
def test_the_host_refuses_a_generator_of_the_device(default):
    generator, kept = torch.cuda.default_generators[0] if default else torch.Generator("cuda"), torch.ones(3)
    for draw in (lambda: torch.randperm(9, generator=generator), lambda: kept.normal_(generator=generator)):
        with pytest.raises(RuntimeError, match=r"Expected a 'cpu' .* but found 'cuda'"):
            draw()
    assert kept.tolist() == [1, 1, 1]


def test_the_default_dtype_reaches_the_lender_and_the_key():
    whole = torch.tensor([1], device="cuda")
    try:
        for dtype in (torch.float32, torch.float64, torch.float32):
            torch.set_default_dtype(dtype)
            assert (whole / 3).item() == (whole.cpu() / 3).item() and torch.ones(1, device="cuda").dtype == dtype
    finally:
        torch.set_default_dtype(torch.float32)


def test_the_attention_back_end_reaches_the_lender():
    x = torch.randn(1, 1, 4, 8, device="cuda", dtype=torch.float64)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION), pytest.raises(RuntimeError, match=r"No viable|No available"):
        F.scaled_dot_product_attention(x, x, x).cpu()
    assert F.scaled_dot_product_attention(x, x, x).isfinite().all()


def test_determinism_reaches_the_lender():
    values, where = torch.ones(2, device="cuda"), torch.zeros(2, dtype=torch.long, device="cuda")
    torch.use_deterministic_algorithms(True)
    try:
        with pytest.raises(RuntimeError, match="deterministic"):
            values.put(where, values).cpu()
    finally:
        torch.use_deterministic_algorithms(False)
    assert values.put(where, values).tolist() == [1, 1]


def test_a_program_cannot_run_far_ahead_of_the_device_and_less_far_if_that_is_slow(monkeypatch):
    x = torch.zeros(1, device="cuda")

    def waits(calls, patience_s):
        monkeypatch.setattr("neargpu.client.pytorch.dispatch.remote_device._BACKLOG_S", patience_s)
        before = neargpu.report().waits
        for _ in range(calls):
            x.add_(1)
        return neargpu.report().waits - before

    assert waits(8000, 1e-9) > 100 and 4 <= waits(24_000, 1e9) <= 15 and x.item() == 32_000


def test_a_recurrent_layer_leaves_this_machines_cudnn_alone(recwarn, monkeypatch):
    asked = []
    monkeypatch.setattr(torch.backends.cudnn, "is_acceptable", asked.append)
    assert torch.nn.LSTM(2, 2).cuda().weight_ih_l0.is_cuda and not asked and not recwarn


def test_cuda_starts_when_the_real_one_would_with_every_counter_and_property(borrower):
    program = """if True:
        import torch, neargpu
        before = torch.cuda.is_initialized(), torch.cuda.memory_stats()
        torch.cuda.current_device()
        print(before, torch.cuda.is_initialized(), neargpu.report().devices)
        counters, facts = torch.cuda.memory_stats(), torch.cuda.get_device_properties()
        print([counters[name] for name in ("reserved_bytes.all.current", "num_ooms", "segment.large_pool.peak")])
        stub = open(torch.__path__[0] + "/_C/__init__.pyi").read().split("class _CudaDeviceProperties:")[1]
        names = [line.split(":")[0].strip() for line in stub.split("\\n\\n")[0].strip().splitlines()]
        names = [name for name in names if not name.startswith("#")]
        print(len(names) > 10, [name for name in names if not hasattr(facts, name)])
    """
    started, counters, properties = borrower.cli("run", "-c", program).splitlines()
    assert (started, properties) == ("(False, OrderedDict()) True []", "True []")
    assert borrower.device != "cpu" or counters == "[0, 0, 0]"


def test_the_load_is_the_lenders_and_is_never_made_up(pair):
    lender, laptop = pair
    program = "import torch; print(0 <= torch.cuda.utilization() <= 100, torch.cuda.device_memory_used() > 2**20)"
    until(lambda: laptop.peer(lender.name).devices[0].utilization is not None)
    assert laptop.cli("run", "-c", program) == "True True\n"
    lender.stop()
    until(lambda: not laptop.peer(lender.name).online)
    assert f"The utilization of the device on {lender.name} is not known" in laptop.attempt("run", "-c", program).stderr


def test_integers_can_be_counted_as_on_cuda():
    counts = torch.histc(torch.tensor([0, 1, 1, 3], dtype=torch.int32).cuda(), 4, 0, 3)
    assert (counts.dtype, counts.tolist()) == (torch.int32, [1, 2, 0, 1])
