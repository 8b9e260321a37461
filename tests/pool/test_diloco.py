"""DiLoCo on two real lenders.

A pool changes what "cuda" means for good. So this file also runs as one program on the borrower, and a test that is
marked `borrowing` is carried out there.
"""

import copy
import importlib.util
import json
import math
import os
import random
import re
import shutil
import signal
import sys
import tempfile
import threading
import traceback
import warnings
import zipfile
from pathlib import Path

import numpy as np
import psutil
import pytest

import neargpu
from neargpu.api import actions
from neargpu.control.client import Control
from neargpu.errors import StoreError
from neargpu.protocol.terms import GAPS
from testbed.machine import until
from tests.test_manual import run_examples

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.optim import SGD, AdamW, lr_scheduler  # noqa: E402
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, WeightedRandomSampler  # noqa: E402

from neargpu.pool.diloco.batches import Batches  # noqa: E402

SAMPLE = Path(__file__).with_name("diloco-1.checkpoint")
SCENES = {}
PUBLISHED = {"outer_lr": 0.7, "outer_momentum": 0.9}


@pytest.fixture(scope="module")
def laptop(lasting_machine):
    if not importlib.util.find_spec("distributed"):
        pytest.skip("needs the pool extra")
    one_thread = {"OMP_NUM_THREADS": "1"}
    laptop, *lenders = machines = [lasting_machine(name, start=False) for name in ("laptop", "den", "lab")]
    for machine in machines:
        machine.variables |= one_thread
        machine.start("--port", "0")
    for lender in lenders:
        lender.ask(actions.Share("cpu", agree=[*GAPS]))
        laptop.pair_with(lender)
    laptop.facts = [[f"{each.ask(actions.GetStatus()).id}/cpu", each.node.pid, str(each.home)] for each in lenders]
    laptop.ask(actions.Attach(laptop.facts[0][0]))
    yield laptop
    for machine in machines:
        machine.close()


@pytest.fixture(scope="module")
def program(laptop):
    command = sys.executable, "-m", "tests.pool.test_diloco", json.dumps(laptop.facts)
    with laptop.home.with_suffix(".errors").open("w+") as errors:
        process = laptop.spawn(*command, cwd=Path(__file__).parents[2], stderr=errors)
        process.errors = errors
        yield process
        process.communicate(timeout=60)


def borrowing(scene):
    def test(program):
        print(scene.__name__, file=program.stdin, flush=True)
        answer = program.stdout.readline()
        assert answer, Path(program.errors.name).read_text()
        if failure := json.loads(answer):
            pytest.fail(failure, pytrace=False)

    SCENES[scene.__name__] = scene
    return test


class Room:
    def __init__(self, facts):
        self.targets, self.pids, self.homes = zip(*facts, strict=True)
        self.control = Control(Path(os.environ["NEARGPU_HOME"]))
        self.pool = neargpu.Pool(grace=2)

    def fill(self):
        if len(self.pool.gpus) < 2:
            self.control(actions.Attach(self.targets[1]))
            until(lambda: len(self.pool.gpus) == 2, 120)
        return self.pool


def serve():
    room = Room(json.loads(sys.argv[1]))
    for name in sys.stdin:
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="error", category=UserWarning):
            room.path = Path(folder) / "run.checkpoint"
            try:
                SCENES[name.strip()](room)
                print('""', flush=True)
            except BaseException:
                print(json.dumps(traceback.format_exc()), flush=True)


def network(*middle, width=8):
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(4, width), *middle, nn.Tanh(), nn.Linear(width, 1))


def samples(count=64, seed=0):
    inputs = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
    return inputs, inputs[:, :1] * 2 - inputs[:, 1:2].abs()


def batches(count):
    return [samples(8, seed) for seed in range(count)]


def squared_error(model, batch):
    return (model(batch[0]) - batch[1]).square().mean()


def adam(model):
    return AdamW(model.parameters(), 0.01)


def by_hand(model, rounds, optimizer=adam, outer_lr=1.0, outer_momentum=0.0):
    """DiLoCo as its paper has it. A round is a dict of each lender's batches."""
    model, lenders = copy.deepcopy(model), {}
    outer = SGD(model.parameters(), outer_lr, outer_momentum, nesterov=outer_momentum > 0)
    for work in rounds:
        for name, own in work.items():
            if name not in lenders:
                lenders[name] = (twin := copy.deepcopy(model)), optimizer(twin)
            twin, inner = lenders[name]
            twin.load_state_dict(model.state_dict())
            for batch in own:
                inner.zero_grad()
                squared_error(twin, batch).backward()
                inner.step()
        states = [lenders[name][0].state_dict() for name in work]
        for name, weight in model.named_parameters():
            weight.grad = weight.detach() - torch.stack([state[name] for state in states]).mean(0)
        outer.step()
        for name, buffer in model.named_buffers():
            buffer.copy_(torch.stack([state[name] for state in states]).double().mean(0))
    return model


def assert_alike(model, other, within=1e-5):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=within)


def test_the_manuals_example_learns(laptop, tmp_path):
    first, _, last = map(float, re.findall(r"loss (\S+) on", run_examples("training.md", laptop, tmp_path)))
    assert last < first and (tmp_path / "run.checkpoint").exists()


@borrowing
def test_a_newcomer_starts_from_the_master_weights(room):
    model, data = network(), batches(9)
    expected = by_hand(model, [{"den": data[:3]}, {"den": data[3::2], "lab": data[4::2]}])
    training = neargpu.DiLoCo(room.pool, model, data, squared_error, optimizer=adam)
    rounds = training.train(6, local_steps=3, on_round=lambda record: room.fill())
    assert [len(record.devices) for record in rounds] == [1, 2]
    assert_alike(model, expected)


@borrowing
def test_one_local_step_equals_one_process_on_the_joined_batch(room):
    def optimizer(model):
        groups = [
            {"params": model[0].parameters(), "weight_decay": 0.5},
            {"params": [*model[2].parameters(), model.idle]},
        ]
        return AdamW(groups)

    def scheduler(optimizer):
        return lr_scheduler.OneCycleLR(optimizer, [0.05, 0.02], total_steps=8)

    model, data = network(), batches(16)
    model.idle = nn.Parameter(torch.ones(3))  # it gets no gradient, and so no decay
    alone, losses = copy.deepcopy(model), []
    schedule = scheduler(inner := optimizer(alone))
    for pair in zip(data[::2], data[1::2], strict=True):
        inner.zero_grad()
        losses.append(squared_error(alone, [torch.cat(parts) for parts in zip(*pair, strict=True)]))
        losses[-1].backward()
        nn.utils.clip_grad_norm_(alone.parameters(), 0.5)
        inner.step()
        schedule.step()
    options = {"optimizer": optimizer, "scheduler": scheduler, "clip": 0.5}
    rounds = neargpu.DiLoCo(room.fill(), model, data, squared_error, **options).train(8, local_steps=1)
    assert_alike(model, alone, 1e-6)
    assert [record.loss for record in rounds] == pytest.approx([loss.item() for loss in losses], rel=1e-5)


@borrowing
def test_rounds_follow_the_paper_and_average_batch_norms_statistics(room):
    def optimizer(model):
        return SGD(model.parameters(), 0.05, 0.5)

    model, data = network(nn.BatchNorm1d(8)), batches(14)
    work = [{"den": data[at : at + 6 : 2], "lab": data[at + 1 : at + 6 : 2]} for at in (0, 6, 12)]
    expected = by_hand(model, work, optimizer, **PUBLISHED)
    training = neargpu.DiLoCo(room.fill(), model, data, squared_error, optimizer=optimizer, **PUBLISHED)
    rounds = training.train(7, local_steps=3)
    assert [(record.step, record.local_steps) for record in rounds] == [(3, 3), (6, 3), (7, 1)]
    assert model[1].num_batches_tracked == 7
    assert_alike(model, expected)


@borrowing
def test_the_defaults_do_as_well_as_plain_training_at_any_length_and_the_record_is_of_the_model(room):
    inputs = samples(256)[0]
    everything = inputs, inputs @ torch.tensor([[2.0], [-1], [0.5], [3]]) + 0.1 * samples(256, 1)[0][:, :1]

    def losses(**outer):
        model, true = nn.Linear(4, 1), []
        options = {"optimizer": lambda model: SGD(model.parameters(), 0.05), **outer}
        training = neargpu.DiLoCo(room.fill(), model, [everything], squared_error, **options)
        rounds = training.train(300, on_round=lambda _: true.append(squared_error(model, everything).item()))
        assert [record.loss for record in rounds] == pytest.approx(true, rel=1e-3)
        return true

    assert max(losses()) < 0.012 and min(losses(**PUBLISHED)[:2]) > 0.1  # the noise alone is 0.01


@borrowing
def test_only_trained_weights_cross_in_a_round_and_the_cache_keeps_only_frozen_ones(room):
    def cached():
        return sum(file.stat().st_size for file in Path(room.homes[0]).glob("**/uploads/**/*") if file.is_file())

    def trained(int8):
        torch.manual_seed(0)
        model = network(*(nn.Linear(256, 256, bias=False) for _ in range(3)), width=256)
        model[2].weight = model[1].weight
        model[3].requires_grad_(False)
        model.register_buffer("mask", torch.full((50, 50), -math.inf))
        start = copy.deepcopy(model)
        training = neargpu.DiLoCo(pool, model, batches(4), squared_error, int8=int8)
        training.train(2, local_steps=2)
        first_change = model[1].weight - start[1].weight
        rounds = training.train(20, local_steps=2)
        assert model[2].weight is model[1].weight and not torch.equal(model[1].weight, start[1].weight)
        assert torch.equal(model[3].weight, start[3].weight)
        return first_change, rounds

    def moved():
        return sum(gpu.report().bytes_up + gpu.report().bytes_down for gpu in pool.gpus)

    pool, size = room.fill(), 4 * (256 * 256 + 6 * 256 + 1)
    before = moved()
    (plain, rounds), (rounded, small_rounds) = trained(False), trained(True)
    assert sum(record.all_bytes for record in rounds + small_rounds) == moved() - before
    for records, down, within in ((rounds, 1, {"abs": 24}), (small_rounds, 0.26, {"rel": 0.005})):
        ups = [2, 2] + [1] * 8  # each call of `train` begins by sending the weights
        assert [each.sync_bytes for each in records] == pytest.approx([2 * (up + down) * size for up in ups], **within)
    assert 0 < (rounded - plain).norm() < 0.01 * plain.norm()
    assert 4 * 256 * 256 <= cached() < 1.1 * 4 * 256 * 256


@borrowing
def test_steps_too_small_for_half_precision_add_up(room):
    for dtype, local_steps in ((torch.bfloat16, 10), (torch.float16, 10), (torch.bfloat16, 1)):
        model = nn.Linear(1, 1, bias=False).to(dtype)
        nn.init.ones_(model.weight)
        options = {"optimizer": lambda model: AdamW(model.parameters(), 2e-4, weight_decay=0), "outer_momentum": 0}
        data = [torch.ones(1, 1, dtype=dtype)]
        neargpu.DiLoCo(room.fill(), model, data, lambda m, x: m(x), outer_lr=1, **options).train(20, local_steps)
        assert model.weight.dtype == dtype and model.weight.item() == torch.tensor(0.996, dtype=dtype).item() < 1


@borrowing
def test_numbers_that_are_not_finite_never_reach_the_model(room):
    model, data = network(), batches(8)
    data[1][0][0, 0] = math.nan
    expected = by_hand(model, [{"den": data[0:4:2]}, {"den": data[4::2], "lab": data[5::2]}])
    with pytest.warns(UserWarning, match="not finite on .* on lab"):
        rounds = neargpu.DiLoCo(room.fill(), model, data, squared_error, optimizer=adam).train(4, local_steps=2)
    assert [len(record.left_out) for record in rounds] == [1, 0]
    assert_alike(model, expected)

    def finite_with_no_gradient(model, batch):
        return (0 * squared_error(model, batch)).sqrt()

    for int8, local_steps in ((True, 2), (False, 1)):
        training = neargpu.DiLoCo(room.pool, model, data[2:], finite_with_no_gradient, int8=int8)
        with pytest.warns(UserWarning), pytest.raises(neargpu.OperationFailed, match="in 5 rounds"):
            training.train(4, local_steps)
        assert training.step == 0
        assert_alike(model, expected)


class Noisy(TensorDataset):
    def __getitem__(self, index):
        inputs, target = super().__getitem__(index)
        return inputs + 0.01 * (torch.randn(4) + random.random() + np.random.rand()), target


def chancy_run(pool, path, loss=squared_error, seed=0):
    model = network(nn.BatchNorm1d(8), nn.Dropout(0.2))
    options = {"optimizer": adam, "scheduler": lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.9)}
    options |= PUBLISHED
    return model, neargpu.DiLoCo(
        pool, model, Noisy(*samples(40)), loss, batch_size=8, checkpoint=path, seed=seed, **options
    )


@borrowing
def test_a_resumed_run_equals_an_uninterrupted_one(room):
    for local_steps in (3, 1):
        path = room.path.with_name(f"{local_steps}")
        whole, training = chancy_run(room.fill(), None)
        losses = [record.loss for record in training.train(3 * local_steps, local_steps)]
        chancy_run(room.pool, path)[1].train(2 * local_steps, local_steps)
        resumed, training = chancy_run(room.pool, path)
        assert training.step == 2 * local_steps
        assert [record.loss for record in training.train(3 * local_steps, local_steps)] == losses
        assert_alike(resumed, whole, 0)
    assert chancy_run(room.pool, None, seed=1)[1].train(1, 1)[0].loss != losses[0]


@borrowing
def test_ctrl_c_keeps_the_last_round(room):
    calls, heard = [], threading.Event()

    def interrupting(model, batch):
        calls.append(id(model))
        if calls.count(id(model)) == 5 and id(model) == calls[0]:  # a step into the second round
            signal.raise_signal(signal.SIGINT)
            heard.wait(0.3)
        return squared_error(model, batch)

    whole, training = chancy_run(room.fill(), None)
    training.train(3, 3)
    after_one_round = copy.deepcopy(whole)
    training.train(6, 3)
    model, training = chancy_run(room.pool, room.path, interrupting)
    with pytest.raises(KeyboardInterrupt):
        training.train(10**6, 3)
    kept = training.step  # 3, unless the signal took a whole round to arrive
    assert_alike(model, {3: after_one_round, 6: whole}[kept], 0)
    resumed, again = chancy_run(room.pool, room.path)
    assert again.step == kept
    for each, run in ((resumed, again), (model, training)):
        run.train(6, 3)
        assert_alike(each, whole, 0)


@borrowing
def test_the_suggestion_follows_the_measured_times_and_trains_nothing(room):
    untried, training = chancy_run(room.fill(), None)
    training.train(3, 3)
    model, training = chancy_run(room.pool, room.path)
    assert 1 <= training.suggest_local_steps() <= 500 and training.step == 0
    (last,) = training.train(3, 3)
    assert_alike(model, untried, 0)
    steps, step_s = training.suggest_local_steps(overhead=0.5), last.compute_s / 3
    assert (steps - 1) * step_s < last.sync_s <= steps * step_s
    assert training.suggest_local_steps(overhead=1e-9) == 500


@borrowing
def test_a_checkpoint_of_the_first_format_resumes(room):
    """It holds two rounds of this run."""
    model, data = network(), batches(12)
    work = [{"den": data[at : at + 4 : 2], "lab": data[at + 1 : at + 4 : 2]} for at in (0, 4, 8)]
    expected = by_hand(model, work, **PUBLISHED)
    nn.init.zeros_(model[0].weight)
    shutil.copy(SAMPLE, room.path)
    options = {"optimizer": adam, "checkpoint": room.path, **PUBLISHED}
    training = neargpu.DiLoCo(room.fill(), model, data, squared_error, **options)
    assert training.step == 4
    training.train(6, 2)
    assert_alike(model, expected)


@borrowing
def test_a_checkpoint_that_does_not_fit_is_explained_and_left_alone(room):
    def refused(content, message, model=None, optimizer=adam):
        model = model or network()
        before = copy.deepcopy(model)
        room.path.write_bytes(content)
        with pytest.raises(StoreError, match=message):
            neargpu.DiLoCo(room.pool, model, batches(1), squared_error, optimizer=optimizer, checkpoint=room.path)
        assert room.path.read_bytes() == content
        assert_alike(model, before, 0)

    good = SAMPLE.read_bytes()
    for content in (b"", good[:-100], good[:50] + bytes([good[50] ^ 1]) + good[51:]):
        refused(content, "is damaged")
    refused(good, r"0.weight is trained, torch.float32 \[8, 4\] there, .* \[9, 4\] here", network(width=9))
    refused(good, "the optimiser is AdamW on 4 tensors there, SGD", optimizer=SGD)
    torch.save(network().state_dict(), room.path)
    refused(room.path.read_bytes(), "is not a DiLoCo checkpoint")
    with zipfile.ZipFile(room.path, "w") as archive:
        archive.writestr("run.json", '{"format": "neargpu-diloco", "version": 2}')
    refused(room.path.read_bytes(), "newer NearGPU")
    with pytest.raises(StoreError, match="Cannot write"):
        neargpu.DiLoCo(room.pool, network(), batches(1), squared_error, checkpoint=room.path / "below a file")


@borrowing
def test_mistakes_are_named(room):
    class Stubborn(nn.Linear):
        def __deepcopy__(self, memo):
            return Stubborn(4, 1)

    model = network()
    usual = {"pool": room.pool, "model": model, "data": batches(2), "loss": squared_error}
    for message, options in {
        "optimiser of its own": {"optimizer": adam(model)},
        "another model": {"optimizer": lambda _: adam(model)},
        "function of both": {"loss": nn.MSELoss()},
        r"returned a tensor of shape \[8, 1\]": {"loss": lambda model, batch: model(batch[0])},
        "Give batch_size": {"data": TensorDataset(*samples())},
        "cannot be read again": {"data": iter(batches(2))},
        "is empty": {"data": []},
        "nothing to train": {"model": network().requires_grad_(False)},
        "true copy": {"model": Stubborn(4, 1)},
        "outer_momentum=1": {"outer_momentum": 1},
        "depends on the step": {"scheduler": lr_scheduler.ReduceLROnPlateau},
    }.items():
        with pytest.raises(neargpu.BadInput, match=message):
            neargpu.DiLoCo(**usual | options).train(1)
    with pytest.raises(neargpu.BadInput, match="local_steps=0"):
        neargpu.DiLoCo(**usual).train(1, 0)


@borrowing
def test_training_goes_on_without_a_lender_that_is_killed(room):
    def kill(lender):
        node = psutil.Process(room.pids[lender])
        for process in [node, *node.children(recursive=True)]:
            process.kill()

    def loss(model, batch):
        for lender, fatal in ((1, 7), (0, 12)):
            if torch.equal(batch[0].cpu(), data[fatal][0]):
                kill(lender)
        return squared_error(model, batch)

    model, data = network(), batches(13)
    expected = by_hand(model, [{"den": data[0:4:2], "lab": data[1:4:2]}, {"den": data[4:8:2]}, {"den": data[8:10]}])
    training = neargpu.DiLoCo(room.fill(), model, data, loss, optimizer=adam, checkpoint=room.path)
    rounds = training.train(6, local_steps=2)
    assert [(len(record.devices), len(record.left_out)) for record in rounds] == [(2, 0), (1, 1), (1, 0)]
    assert_alike(model, expected)

    with pytest.raises(neargpu.LenderLost):
        training.train(100, local_steps=2)
    saved = network()
    assert neargpu.DiLoCo(room.pool, saved, data, loss, optimizer=adam, checkpoint=room.path).step == 8
    assert_alike(saved, model, 0)


class Stream(IterableDataset):
    def __iter__(self):
        return (number + random.random() for number in random.sample(range(12), 12))


@pytest.mark.parametrize(
    ("data", "batch_size"),
    [
        (torch.arange(12), 4),
        (DataLoader(range(12), 4, shuffle=True, generator=torch.Generator()), None),
        (DataLoader(range(12), 4, sampler=WeightedRandomSampler([1] * 12, 12, replacement=False)), None),
        (Stream(), 4),
    ],
)
def test_a_batch_depends_only_on_the_seed_and_its_number(data, batch_size):
    def taken(numbers, seed=0):
        source = Batches(data, batch_size, seed)
        source.begin(min(numbers))
        return {number: source.take(number).tolist() for number in numbers}

    before = torch.get_rng_state(), random.getstate()
    in_order = taken(range(9))
    assert torch.equal(torch.get_rng_state(), before[0]) and random.getstate() == before[1]
    epochs = [[int(each) for number in range(at, at + 3) for each in in_order[number]] for at in (0, 3)]
    assert sorted(epochs[0]) == sorted(epochs[1]) == [*range(12)] and epochs[0] != epochs[1]
    assert taken([8, 4, 5]) == {number: in_order[number] for number in (4, 5, 8)}
    assert taken(range(9), seed=1) != in_order


if __name__ == "__main__":
    serve()
