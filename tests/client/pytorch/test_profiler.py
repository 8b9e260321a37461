"""`torch.profiler` and the device's time."""

import json

import pytest

import neargpu

torch = pytest.importorskip("torch")

Activity = torch.profiler.ProfilerActivity


@pytest.mark.parametrize("activities", [None, [Activity.CPU, Activity.CUDA], [Activity.CUDA]])
def test_each_operator_gets_the_time_that_the_device_spent_on_it(cuda, activities, tmp_path):
    weight = torch.ones(700, 700, device=cuda, requires_grad=True)
    torch.cuda.synchronize()
    before = neargpu.report().device_busy_s
    with torch.profiler.profile(activities=activities) as run:
        with torch.profiler.record_function("forward"):
            loss = (weight @ weight).sum()
        loss.backward()
    spent_us = (neargpu.report().device_busy_s - before) * 1e6
    rows = {row.key: row for row in run.key_averages()}
    kernels = [row for key, row in rows.items() if key.endswith("on the lender")]
    assert sum(row.self_device_time_total for row in kernels) == pytest.approx(spent_us, rel=0.02)
    assert rows["aten::mm"].count == rows["mm on the lender"].count == 3
    assert rows["aten::mm"].device_time_total == pytest.approx(rows["mm on the lender"].device_time_total)
    assert 0 < rows["forward"].device_time_total < spent_us
    assert "Self CUDA time total" in run.key_averages().table() and not any("neargpu" in key for key in rows)

    run.export_chrome_trace(str(tmp_path / "trace.json"))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert sum(each["dur"] for each in events if each.get("cat") == "kernel") == pytest.approx(spent_us, rel=0.02)


def test_calls_wait_only_while_the_device_is_profiled(cuda):
    x = torch.ones(4, device=cuda)

    def waits():
        torch.cuda.synchronize()
        before = neargpu.report().waits
        x + x + x
        return neargpu.report().waits - before

    with torch.profiler.profile(activities=[Activity.CPU]):
        assert waits() == 0
    with torch.profiler.profile(schedule=torch.profiler.schedule(wait=1, warmup=1, active=1, repeat=1)) as run:
        assert [(waits(), run.step())[0] for _ in range(4)] == [0, 0, 2, 0]
