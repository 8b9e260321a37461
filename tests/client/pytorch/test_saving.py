"""A checkpoint survives the loss of its lender, and can be saved from a signal's handler."""

import json
import stat

import pytest
import torch

LOSES_ITS_LENDER = """
    import json, os, sys, cupy, numpy, torch, neargpu, safetensors.torch
    from neargpu.client.activation import activated
    os.chdir(sys.argv[1])
    tensor = torch.ones(64, 64, device="cuda")
    savers = {
        "a.pt": lambda path: torch.save({"w": tensor}, path),
        "old.pt": lambda path: torch.save(tensor, path, _use_new_zipfile_serialization=False),
        "a.safetensors": lambda path: safetensors.torch.save_file({"w": tensor}, path),
        "a.npy": lambda path, array=cupy.ones(9): cupy.save(path, array),
        "a.npz": lambda path, array=cupy.ones(9): cupy.savez(path, w=array),
    }
    for path, save in savers.items():
        save(path)
    before, failed = {path: open(path, "rb").read() for path in savers}, []
    print(activated().slots[0].lease.id, flush=True)
    input()
    for path, save in [*savers.items(), ("new.pt", savers["a.pt"])]:
        try:
            save(path)
        except neargpu.LenderLost:
            failed.append(path)
    print(json.dumps([len(failed), {path: open(path, "rb").read() for path in os.listdir()} == before]))
"""


@pytest.mark.usefixtures("arrays_too")
def test_losing_the_lender_during_a_save_leaves_every_file_as_it_was(borrower, script, tmp_path):
    from testbed.machine import NEARGPU

    pytest.importorskip("safetensors")
    (folder := tmp_path / "checkpoints").mkdir()
    program = borrower.spawn(*NEARGPU, "run", script(LOSES_ITS_LENDER), folder)
    borrower.lender.cli("end", program.stdout.readline())
    printed, errors = program.communicate("\n")
    assert json.loads(printed) == [6, True], errors


def test_saving_over_a_file_keeps_its_mode_and_its_links(cuda, tmp_path):
    path, soft, hard = (tmp_path / name for name in ("a.pt", "latest.pt", "best.pt"))
    torch.save(torch.zeros(1, device=cuda), path)
    path.chmod(0o640)
    soft.symlink_to(path)
    torch.save(torch.ones(1, device=cuda), str(soft))
    assert soft.is_symlink() and stat.S_IMODE(path.stat().st_mode) == 0o640 and torch.load(path).item() == 1
    hard.hardlink_to(path)
    torch.save(torch.full((1,), 2, device=cuda), f=path)
    assert torch.load(hard).item() == 2 and len([*tmp_path.iterdir()]) == 3
    with pytest.raises(RuntimeError, match="does not exist"):
        torch.save(1, tmp_path / "no" / "a.pt")


SAVES_ON_A_SIGNAL = """
    import signal, sys, torch
    x, saved = torch.ones(64, 64, device="cuda"), []

    def save(*_):
        torch.save(x, sys.argv[1])
        saved.append(torch.load(sys.argv[1]).sum().item())

    signal.signal(signal.SIGALRM, save)
    for trial in range(30):
        signal.setitimer(signal.ITIMER_REAL, 0.01)
        while len(saved) <= trial:
            (x @ x).sum().item()
    print(saved == [4096] * 30, signal.getsignal(signal.SIGALRM) is save)
"""


def test_a_signals_handler_can_save_at_any_moment(borrower, script, tmp_path):
    assert borrower.cli("run", script(SAVES_ON_A_SIGNAL), tmp_path / "a.pt") == "True True\n"
