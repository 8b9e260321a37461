"""The wheel, as the installer leaves it. These share one installation, and the last of them removes it."""

from pathlib import Path

import pytest

from neargpu.api import actions
from neargpu.store.pairings import Borrower, Pairings
from testbed.machine import until

pytestmark = pytest.mark.timeout(400)

CHECKOUT = Path(__file__).parents[2]


def files_in(folder):
    found = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return {path for path in found if not any(part.startswith((".", "__pycache__")) for part in path.parts)}


def test_the_wheel_holds_every_file_of_the_product_and_the_licence(account):
    wanted = files_in(CHECKOUT / "app") | {"resources" / path for path in files_in(CHECKOUT / "resources")}
    assert {".py", ".wgsl", ".svg", ".qss"} <= {path.suffix for path in wanted}
    assert files_in(account.packages / "neargpu") == wanted
    assert {path.name for path in account.packages.glob("neargpu-*/licenses/*")} == {"LICENSE", "NOTICE"}
    assert {path.name.partition("-")[0] for path in account.packages.iterdir()} == {"neargpu", "borrowed.pth"}
    assert not (account.checkout / "build").exists()


def test_it_adds_a_launcher_and_says_how_to_reach_the_command(account):
    share = account.folder / ".local/share"
    assert f'Exec="{account.root}/env/bin/python" ' in (share / "applications/neargpu.desktop").read_text("utf-8")
    assert (share / "icons/hicolor/scalable/apps/neargpu.svg").is_file()
    assert "~/.local/bin is not on your PATH" in account.said and "~/.zshrc" in account.said


def test_the_demo_runs_and_opens_the_window_beside_a_users_own_app(account, qt):
    demo = account.spawn(account.command, "demo", cwd=account.project, env={"TMPDIR": str(account.folder)})
    assert any("Close the window" in line for line in demo.stderr)
    (home,) = account.folder.glob("neargpu-*/demo-borrower")
    until(lambda: (home / "window.lock").exists(), 60)
    (home / "window.knock").touch()
    until(lambda: not (home / "window.knock").exists(), 60)  # only a window that is up answers
    until(lambda: [*home.glob("runs/*/result.ppm")], 60)
    demo.terminate()
    _, errors = demo.communicate(timeout=60)
    assert demo.returncode == 0 and "Traceback" not in errors, errors


def test_a_failed_upgrade_leaves_the_old_one_running_with_its_pairings(account):
    Pairings(borrowers=[Borrower("1" * 16, "laptop", "0" * 64, [])]).save(account.home)
    before = account.start("--port", "0").ask(actions.GetStatus())
    module = "node/node.py"
    (account.checkout / "app" / module).write_text("raise RuntimeError('a bad commit')")
    code, said = account.install()
    assert code == 1 and "a bad commit" in said and "undone" in said, said
    assert (account.packages / "neargpu" / module).read_bytes() == (CHECKOUT / "app" / module).read_bytes()
    after = account.ask(actions.GetStatus())
    assert after.pid != before.pid and after.id == before.id and [each.name for each in after.pairings] == ["laptop"]
    assert {path.name for path in account.root.glob("env*")} == {"env"}


def test_uninstalling_leaves_only_the_pairings_and_settings(account):
    Pairings().save(account.home)
    autostart = account.folder / ".config/autostart/neargpu.desktop"
    engines = account.home / "engines/abc/lib/python3/site-packages/neargpu-base.pth"
    for file in (autostart, engines):
        file.parent.mkdir(parents=True)
        file.touch()
    code, said = account.finish("sh", account.root / "install.sh", "--uninstall")
    assert code == 0 and str(account.home) in said, said
    assert not account.running() and not autostart.exists() and not any(account.home.glob("engines/*"))
    assert files_in(account.folder / ".local") == set() and (account.home / Pairings.FILE).exists()
