"""What only a CUDA lender decides, beside direct use of the same hollow GPU."""

import pytest

from neargpu.api import actions
from testbed.hollow import sweep

pytestmark = pytest.mark.timeout(900)

PRELUDE = """
    import json, sys, torch, torch.nn.functional as F
    from pathlib import Path
    sys.path.append({root!r})
    from testbed.hollow import Card
    card = Card(Path({cards!r}["neargpu" in sys.modules]))
"""


@pytest.fixture
def both(bench):
    cards = [str(bench.own_card.folder), str(bench.card.folder)]
    return lambda source: bench.both(PRELUDE.format(root=str(sweep.environments.ROOT), cards=cards) + source)


def test_small_models_and_a_slice_of_the_operators_agree_with_direct_use(cuda_python, tmp_path):
    plan = sweep.Plan(kinds=["float32", "float16", "int64", "autocast", "errors"], samples=1, one_in=8)
    verdicts = sweep.sweep(cuda_python, tmp_path, plan)
    assert sweep.unexplained(verdicts) == []
    outcomes = [each.outcome for each in verdicts]
    assert outcomes.count("same") > 1000 and outcomes.count("both fail") > 50


@pytest.mark.parametrize(
    ("borrowed", "outcome"),
    [
        ({"results": [["float32 [2, 3]", "[3, 1]", "[3, 1]"]], "launched": {}}, "same"),
        ({"results": [["float32 [2, 3]", "[1, 2]", "[1, 2]"]]}, "strides"),
        ({"results": [["float16 [2, 3]", "[3, 1]", "[3, 1]"]]}, "result"),
        ({"results": []}, "result"),
        ({"error": ["RuntimeError"], "message": ""}, "refused"),
        ({}, "crashes"),
    ],
)
def test_the_judge_notices_each_kind_of_difference(borrowed, outcome):
    direct = {"results": [["float32 [2, 3]", "[3, 1]", "[3, 1]"]], "launched": {}}
    verdict = sweep.judge("sin float32", direct, borrowed)
    assert verdict.outcome == outcome and sweep.unexplained([verdict]) == [verdict] * (outcome != "same")


KERNELS = """
    def launched(work):
        work()
        torch.cuda.synchronize()
        with card.traced() as names:
            work()
            torch.cuda.synchronize()
        return {name: count for name, count in names.items() if name not in ("wait", "upload", "download", "memset")}

    def without_gradients(mode):
        with mode():
            return linear(transposed)

    def softmax():
        with torch.autocast("cuda"):
            return half.softmax(1)

    linear, transposed = torch.nn.Linear(8, 16).cuda(), torch.ones(5, 3, 8).cuda().transpose(0, 1)
    lstm, half = torch.nn.LSTM(8, 16, 2), torch.ones(4, 8).half().cuda()
    weights = [each.clone() for each in lstm.parameters()]
    lstm.cuda().flatten_parameters()
    assert all(each.cpu().equal(before) for each, before in zip(lstm.parameters(), weights))
    steps, scores = torch.ones(5, 3, 8).cuda(), torch.zeros(9, 2, 5).cuda().requires_grad_()
    works = {
        "no_grad": lambda: without_gradients(torch.no_grad),
        "inference_mode": lambda: without_gradients(torch.inference_mode),
        "lstm": lambda: lstm(steps),
        "ctc_loss": lambda: F.ctc_loss(scores, torch.ones(5).int(), [9, 9], [3, 2]),
        "softmax": softmax,
    }
    print(json.dumps({name: launched(work) for name, work in works.items()}))
"""


def test_the_lender_launches_the_kernels_of_direct_use(both):
    direct, borrowed = both(KERNELS)
    assert borrowed == direct
    assert "cublasGemmEx" in direct["no_grad"] and "cudnnCTCLoss" in direct["ctc_loss"] and "copy" not in direct["lstm"]


NEW_LENGTHS = """
    import json, torch, neargpu, torch.nn.functional as F
    waits = []
    for length in (7, 9, 40, 33):
        before = neargpu.report().waits
        heads = torch.zeros(2, 4, length, 32, device="cuda", requires_grad=True)
        result = F.scaled_dot_product_attention(heads, heads, heads)
        result.transpose(1, 2).view(2, length, 128).square().sum().backward()  # as efficient attention lays it out
        waits.append(neargpu.report().waits - before)
    print(json.dumps(waits))
"""


def test_the_order_of_a_results_dimensions_is_asked_once_and_not_for_each_length(bench):
    assert bench.printed(bench.borrowing(bench.script(NEW_LENGTHS), cpu_wheel=True))[1:] == [0, 0, 0]


HUNGRY = """
    import json, torch
    MB = 2**20
    # Each one's results take less than half of what is free, and its temporaries more than all of it.
    works = {
        "sort": (11, lambda x: x.sort()),
        "argsort": (11, lambda x: x.argsort(stable=True)),
        "median": (11, lambda x: x.median()),
        "sum of a copy": (40, lambda x: x.sum(dtype=torch.complex128)),
        "isin": (11, lambda x: torch.isin(x, x)),
        "accumulate": (11, lambda x: x.new_zeros(4).index_put_([x.view(torch.int64)], x[0], accumulate=True)),
        "product of a strided matrix": (1, lambda x: x[:1].expand(9000, 9000) @ x[:9000, None]),
    }
    outcomes = {}
    for name, (millions, work) in works.items():
        torch.cuda.empty_cache()
        x = torch.zeros(millions * MB, device="cuda")
        room = (160 if name == "accumulate" else 280) * MB
        ballast = torch.empty(torch.cuda.mem_get_info()[0] - room, dtype=torch.uint8, device="cuda")
        torch.cuda.synchronize()
        try:
            work(x)
            outcomes[name] = "late"
            torch.cuda.synchronize()
            outcomes[name] = "fits"
        except torch.OutOfMemoryError:
            outcomes.setdefault(name, "at its line")
        del x, ballast
    print(json.dumps(outcomes))
"""


@pytest.mark.parametrize("limit", ["2G", "none"])
def test_a_call_whose_temporaries_do_not_fit_fails_at_its_line(bench, limit):
    bench.den.ask(actions.Share("cuda:0", limit))
    try:
        outcomes = bench.printed(bench.borrowing(bench.script(HUNGRY), cpu_wheel=True))
    finally:
        bench.den.ask(actions.Share("cuda:0", "none"))
    assert outcomes == dict.fromkeys(outcomes, "at its line") and len(outcomes) == 7


BROKEN = """
    import torch
    try:
        torch.tensor(list(b"device-side assert"), dtype=torch.uint8).cuda().sum().item()
    except Exception as error:
        print(type(error).__name__, error)
"""


def test_a_failed_assertion_on_the_device_ends_the_lease_with_its_cause(bench):
    printed = bench.output(bench.borrowing(bench.script(BROKEN), cpu_wheel=True))
    assert printed.startswith("LenderLost") and "device-side assert triggered" in printed
