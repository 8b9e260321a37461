"""Finding a device and waiting for one, with real nodes and programs."""

import csv
import json
import signal

import psutil
import pytest

import neargpu
from neargpu.api import actions
from testbed.machine import NEARGPU, until
from testbed.workers import keep_busy

MB = 2**20


def line_with(process, words):
    while words not in (line := process.stderr.readline()):
        assert line, f"It ended without saying {words!r}."
    return line


def finish(process):
    _, errors = process.communicate("\n")
    assert process.returncode == 0, errors


@pytest.fixture
def three(pair, machine):
    (den, ann), bob = pair, machine("bob")
    bob.attach_to(den)
    den.cli("share", "cpu", "--leases", "1", "--memory", "400M")
    return den, ann, bob


def test_turns_go_by_person_a_place_holds_no_worker_and_it_is_given_up_with_its_program(three, job, room, machine):
    den, ann, bob = three
    running = job(ann)
    assert running.stdout.readline() == f"{den.name} 6\n"
    waiting = []
    for person in (ann, ann, ann, bob):
        waiting.append(job(person, "--wait"))
        assert f"on {den.name}: number {len(waiting) if person is ann else 1} in the queue" in line_with(
            waiting[-1], "Waiting"
        )
    interrupted, killed, anns, bobs = waiting
    line_with(anns, "number 4")
    assert (
        len(den.ask(actions.GetStatus()).leases) == 1 and len(psutil.Process(den.node.pid).children()) <= 2
    )  # a spare

    (seen,) = next(each for each in bob.json("peers") if each["name"] == den.name)["devices"]
    assert [each["peer"] for each in seen["room"]["queue"]] == [bob.name, *[ann.name] * 3]
    assert seen["room"]["users"] == [{"peer": ann.name, "program": "job.py", "away": False}]
    assert (seen["room"]["free_places"], seen["has_room"]) == (0, False) and 380 * MB < seen["room"][
        "memory"
    ] <= 400 * MB
    assert "full, 4 waiting" in (table := bob.cli("peers")) and f"On it: {ann.name} (job.py)" in table
    (public,) = machine("stranger").ask(actions.AddAddress(den.ask(actions.GetStatus()).addresses[0])).devices
    assert (public.has_room, public.room) == (False, None)

    interrupted.send_signal(signal.SIGINT)
    killed.kill()
    line_with(anns, "number 2")
    assert "Traceback" not in interrupted.communicate()[1] and interrupted.returncode
    with pytest.raises(neargpu.Busy, match="queue with --wait"), bob.borrow():
        pass
    for following in (bobs, anns):
        finish(running)
        assert following.stdout.readline() == f"{den.name} 6\n"
        running = following
    finish(running)
    until(lambda: room(den).free_places == 1 and not room(den).waiting)


def test_a_turn_is_kept_while_its_command_starts_and_is_given_up_if_that_fails(three, room, tmp_path):
    den, ann, bob = three
    (script := tmp_path / "slow.py").write_text("print(flush=True); input(); raise SystemExit(3)")
    for command in ([script], ["sh", "-c", "echo; read line; exit 3"]):
        run = ann.spawn(*NEARGPU, "run", "--wait", *command)
        run.stdout.readline()
        with pytest.raises(neargpu.Busy), bob.borrow():
            pass
        run.communicate("\n")
        assert run.returncode == 3
        until(lambda: room(den).free_places == 1)


def test_memory_that_was_asked_for_is_kept_and_a_large_job_is_not_overtaken(three, job, room):
    den, ann, bob = three
    den.cli("share", "cpu", "--leases", "4")
    with pytest.raises(neargpu.NotShared, match="at most 400 MB, not 1 GB"), ann.borrow(memory="1G", wait=True):
        pass
    with ann.borrow(memory="300M"):
        assert room(den).memory == 100 * MB
        with pytest.raises(neargpu.Busy, match="100 MB free, not 200 MB"), bob.borrow(memory=200 * MB):
            pass
        large = job(bob, "--wait", "--memory", "350M")
        line_with(large, "number 1")
        with pytest.raises(neargpu.Busy, match="a queue of 1 program"), ann.borrow():
            pass
    assert large.stdout.readline() and room(den).memory == 50 * MB
    finish(large)
    assert "as one word" in ann.attempt("run", "--memory", "8", "GB", "job.py").stderr


def test_any_takes_the_best_free_device_attached_or_not_and_waits_on_all_of_them(machine, job, room):
    laptop, small, large = machine("laptop"), machine("small"), machine("large")
    assert "no lender to choose from" in laptop.attempt("run", "--on", "any", "-c", "pass").stderr
    for lender, memory in ((small, "200M"), (large, "400M")):
        lender.ask(actions.Share("cpu", memory, leases="1"))
        laptop.pair_with(lender)
    assert "offers a device with 1 GB" in laptop.attempt("run", "--on", "any", "--memory", "1G", "-c", "pass").stderr
    first = job(laptop, "--on", "any")
    assert first.stdout.readline().split()[0] == large.name and f"on {large.name}." in first.stderr.readline()
    with pytest.raises(neargpu.Busy, match="No device is free with 300 MB"), laptop.borrow("any", memory="300M"):
        pass
    with laptop.borrow(" ANY") as gpu:
        assert gpu.peer == small.name
        assert "No device is free" in laptop.attempt("run", "--on", "any", "-c", "pass").stderr
        waiting = job(laptop, "--on", "any", "--wait")
        until(lambda: room(small).waiting == room(large).waiting == 1)
    assert waiting.stdout.readline().split()[0] == small.name
    until(lambda: room(large).waiting == 0)
    finish(first), finish(waiting)


def test_a_place_is_taken_again_after_the_lender_restarts(three, program, room):
    den, ann, bob = three
    port = str(den.ask(actions.GetStatus()).port)
    with ann.borrow():
        waiting = program(bob, "print(neargpu.borrow(wait=True).xp.ones(3).sum().item())")
        line_with(waiting, "number 1")
        den.node.kill()
        line_with(waiting, "Still waiting")
    den.start("--port", port)
    assert waiting.communicate()[0] == "3.0\n"


def test_the_log_names_programs_sums_up_borrowers_and_has_who_was_turned_away(three, job, tmp_path):
    den, ann, bob = three
    (odd := tmp_path / "=cmd(),é.py").write_text("import neargpu; neargpu.borrow()")
    ann.cli("run", odd)
    running = job(ann)
    running.stdout.readline()
    for _ in range(3):
        assert "is busy" in bob.attempt("run", odd).stderr
    finish(running)
    until(lambda: not den.ask(actions.GetStatus()).leases)
    assert [each["program"] for each in den.json("log")] == ["job.py", odd.name]
    (refusal,) = json.loads(den.cli("log", "--turned-away", "--json"))
    assert (refusal["peer"], refusal["program"]) == (bob.name, odd.name) and "allows 1 at a time" in refusal["outcome"]
    anns, bobs = json.loads(den.cli("log", "--totals", "--json"))
    assert [(each["peer"], each["leases"], each["turned_away"]) for each in (anns, bobs)] == [
        (ann.name, 2, 0),
        (bob.name, 0, 1),
    ]
    assert anns["seconds"] == pytest.approx(sum(each["ended"] - each["started"] for each in den.json("log")))
    assert "Turned away: " in (text := den.cli("log")) and "IN ALL" in text

    file = tmp_path / "log.csv"
    for _ in range(2):
        assert "3 rows" in den.cli("log", "--csv", file)
    rows = [*csv.DictReader(file.read_text("utf-8-sig").splitlines())]
    assert [(row["program"], row["turned_away"]) for row in rows] == [
        ("'=cmd(),é.py", "False"),
        ("job.py", "False"),
        ("'=cmd(),é.py", "True"),
    ]
    assert "left alone" in den.attempt("log", "--csv", odd).stderr and odd.read_text().startswith("import")


def test_refusals_from_the_queue_are_logged_too(three):
    den, ann, bob = three
    with ann.borrow(), pytest.raises(neargpu.Busy, match="No device is free"), bob.borrow("any"):
        pass
    with pytest.raises(neargpu.NotShared), bob.borrow(den.name, memory="1G", wait=True):
        pass
    outcomes = until(lambda: (found := json.loads(den.cli("log", "--turned-away", "--json")))[1:] and found)
    assert [each["peer"] for each in outcomes] == [bob.name] * 2
    assert "at most 400 MB" in outcomes[0]["outcome"] and "allows 1 at a time" in outcomes[1]["outcome"]


def test_one_who_waits_at_two_lenders_displaces_one_idle_lease(machine):
    laptop, bob, lenders = machine("laptop"), machine("bob"), [machine("left"), machine("right")]
    for lender in lenders:
        lender.cli("share", "cpu", "--leases", "1", "--idle", "2s")
        laptop.pair_with(lender), bob.pair_with(lender)
    with laptop.borrow(lenders[0].name) as first, laptop.borrow(lenders[1].name) as second:
        until(lambda: all(each.ask(actions.GetStatus()).leases[0].idle_s > 2 for each in lenders))
        with bob.borrow("any", wait=True) as gpu:
            ended, kept = (first, second) if gpu.peer == first.peer else (second, first)
            assert kept.notice() is None and kept.xp.ones(2).sum() == 2
            with pytest.raises(neargpu.LenderLost, match="its place was needed"):
                ended.synchronize()


def test_no_idle_lease_is_warned_for_one_who_could_not_start_without_it_either(three, job):
    den, ann, bob = three
    den.cli("share", "cpu", "--leases", "3", "--idle", "1s")
    with ann.borrow(memory="300M") as busy, ann.borrow() as idle:
        keep_busy(busy)
        line_with(large := job(bob, "--wait", "--memory", "200M"), "number 1")
        line_with(small := job(bob, "--wait"), "number 2")  # it would fit, and may not overtake
        until(lambda: den.ask(actions.GetStatus()).leases[1].idle_s > 4)
        assert idle.notice() is None and idle.xp.ones(2).sum() == 2
        den.cli("end", den.ask(actions.GetStatus()).leases[0].id)
        with pytest.raises(neargpu.LenderLost, match="owner"):
            busy.synchronize()
    finish(large), finish(small)
