"""The main job between separate hosts, with nothing but the command line."""

import re
import shutil
from pathlib import Path

import pytest

from testbed.machine import NEARGPU, until

EXAMPLE = Path(__file__).parents[2] / "examples" / "conjugate_gradient.py"

AVAHI = """
set -e
mount -t tmpfs none /run
mkdir /run/dbus
dbus-daemon --system --nofork --nopidfile & bus=$!
trap 'kill $bus $daemon' EXIT
until test -S /run/dbus/system_bus_socket; do sleep 0.1; done
avahi-daemon --no-drop-root --no-chroot --no-rlimits & daemon=$!
for try in $(seq 30); do
    avahi-browse --resolve --parsable --terminate _neargpu._tcp | grep '^=' && break
    sleep 0.3
done
"""


def test_share_discover_pair_attach_and_solve(lan):
    lender, laptop = lan.host("den-pc").start(), lan.host("laptop")
    assert laptop.json("peers") == []
    assert "Sharing CPU" in lender.cli("share", "cpu")

    (peer,) = until(lambda: laptop.json("peers"))
    assert (peer["name"], peer["address"], peer["online"], peer["paired"]) == ("den-pc", lender.address, True, False)
    assert peer["rtt_ms"] > 0 and peer["devices"][0]["memory_total"] > 0

    asking = laptop.spawn(*NEARGPU, "pair", "DEN-PC")
    code = re.fullmatch(r"Pairing code: (\d{3} \d{3})\n", asking.stdout.readline())[1]
    answering = lender.spawn(*NEARGPU, "requests")
    print(code, file=answering.stdin, flush=True)
    assert "Paired with den-pc" in asking.communicate("y\n")[0] and "may now borrow" in answering.communicate()[0]

    assert "as cuda:0" in laptop.cli("attach", "den-pc")
    result = laptop.attempt("run", EXAMPLE)
    assert float(result.stdout.split()[-1]) < 1e-9, result.stderr
    assert "on den-pc; overhead at most" in result.stderr and "is borrowing CPU" in lender.log.read_text()


def test_avahi_sees_the_service(lan):
    if not shutil.which("avahi-browse") or Path("/proc/self/uid_map").read_text().split()[2] == "1":
        pytest.skip("needs avahi-utils, and root to start its daemons")
    lender, onlooker = lan.host("den-pc").start(), lan.host("onlooker")
    lender.cli("share", "cpu")
    out, errors = onlooker.spawn("unshare", "--mount", "sh", "-c", AVAHI).communicate(timeout=60)
    assert f";{lender.address};24816;" in out and '"name=den-pc"' in out, errors
