"""The worker's core, under AddressSanitizer."""

import re
import subprocess
import sys

import pytest

from neargpu.cores.builds import compiler
from testbed.effort import turns
from testbed.environments import ROOT


@pytest.mark.timeout(1200)
@pytest.mark.skipif(sys.platform != "linux" or not compiler(), reason="needs Linux and g++")
def test_hostile_batches_get_pythons_answers_and_damaged_ones_do_no_harm():
    command = sys.executable, "-m", "testbed.fuzz.core", str(turns(500, 50_000))
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    assert int(re.search(r"with ([\d,]+) results", done.stdout)[1].replace(",", "")) > 1000
