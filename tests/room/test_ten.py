"""A room of ten on the namespace LAN."""

import queue
import threading
from collections import Counter

from neargpu.api import actions
from neargpu.store.pairings import Pairings
from testbed.machine import NEARGPU, until

# It holds its place until it is given a line, and starts over if its lender leaves.
JOB = """
import sys, neargpu
while True:
    try:
        with neargpu.borrow() as gpu:
            numbers = gpu.xp.arange(int(sys.argv[1]))
            print(gpu.peer, flush=True)
            input()
            print(int((numbers * numbers).sum()), flush=True)
            break
    except neargpu.LenderLost:
        pass
"""


def test_thirty_jobs_of_six_people_take_turns_on_three_lenders_while_one_leaves_and_a_member_is_removed(lan, tmp_path):
    hosts = [lan.host(name).start() for name in "den attic shed ann bob cy di ed flo mallory".split()]
    lenders, people, mallory = hosts[:3], hosts[3:9], hosts[9]
    hosts[0].cli("group", "create", "lab")
    invitation = hosts[0].cli("group", "invite")
    for joining in [host.spawn(*NEARGPU, "group", "join", invitation) for host in hosts[1:]]:
        assert "Joined lab" in joining.communicate()[0]
    for lender in lenders:
        lender.ask(actions.Share("cpu", leases="1"))
    for host in hosts[3:]:
        until(lambda host=host: len(Pairings.load(host.home).lenders) == 3)

    (script := tmp_path / "job.py").write_text(JOB)
    started, owners = queue.SimpleQueue(), {}

    def start(host, size):
        run = host.spawn(*NEARGPU, "run", "--on", "any", "--wait", script, str(size))
        owners[run] = host.name, size
        expect(run)
        return run

    def expect(run):
        threading.Thread(target=lambda: started.put((run, run.stdout.readline().strip())), daemon=True).start()

    def waiting():
        shared = [each for lender in lenders for each in lender.ask(actions.GetStatus()).shared]
        return {each.room.waiting for each in shared}

    # The first person's jobs take every place, and the rest of hers are the first in the queue.
    running, served = [], {lender.name: [] for lender in lenders}

    def note_start():
        run, lender = started.get(timeout=300)
        still = {
            name for each, (name, _) in owners.items() if each.poll() is None and each not in [run, *dict(running)]
        }
        served[lender].append((owners[run][0], still))
        running.append((run, lender))

    for number in range(30):
        start(people[number // 5], 1000 + number)
        if number < 3:
            note_start()
        elif number % 5 == 4:
            until(lambda number=number: waiting() == {number - 2})
    removed = mallory.spawn(*NEARGPU, "run", "--on", "any", "--wait", script, "1")
    until(lambda: waiting() == {28})
    lenders[0].cli("group", "remove", "mallory")
    assert removed.communicate()[0] == "" and removed.returncode == 1

    results = {}
    while running:
        run, lender = running.pop(0)
        if len(results) >= 9 and lender == "shed":
            lenders[2].cli("unshare")
            print(file=run.stdin, flush=True)
            expect(run)
            until(lambda: waiting() == {30 - len(results) - 2})
            continue
        until(lambda: waiting() == {30 - len(results) - len(running) - 1})
        results[owners[run][1]] = int(run.communicate("\n")[0])
        if len(results) + len(running) < 30:
            note_start()
    assert results == {size: sum(each * each for each in range(size)) for size in range(1000, 1030)}
    assert len(served["shed"]) == 4 and sum(map(len, served.values())) == 31
    for turns in served.values():  # nobody is served again before all who wait have been
        names = [name for name, _ in turns]
        for at, (name, still) in enumerate(turns):
            if name in names[:at]:
                since = names[at - names[:at][::-1].index(name) : at]
                assert still - {name} <= set(since), names
    logged = Counter(each.peer for lender in lenders for each in lender.ask(actions.GetLoans()))
    assert logged == Counter(name for turns in served.values() for name, _ in turns)
