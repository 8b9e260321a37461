"""A model as the owner sees it: a lease like any other."""

import contextlib
import os
import shutil

import openai
import psutil
import pytest

from neargpu.api import actions
from neargpu.protocol.codec import encode
from neargpu.protocol.frames import CALLS, pack
from neargpu.protocol.lease import Open
from neargpu.protocol.limits import DISK_RESERVE_BYTES
from neargpu.protocol.models import Ask, Piece
from neargpu.protocol.version import FEATURES, VERSIONS
from testbed.llama import SERVER, add_model, lending_models
from testbed.machine import until
from testbed.wire import open_lease, reason_for_ending
from tests.models.conftest import client_of
from tests.models.helpers import catch_up, leases, loaded, say, server_of


def kept(den):
    return sorted(den.home.glob("models/*/*/*"))


def test_it_is_listed_logged_has_no_port_and_goes_with_take_it_back(den, user):
    stream = say(user.app, tokens=8000, stream=True)
    next(stream)
    server = server_of(den)
    assert server.exe() == str(SERVER.resolve()) and server.net_connections("inet") == []
    assert "for toy, " in den.cli("status") and ", for toy" in den.cli("log")
    assert leases(den)[0].memory_used == loaded(user)[0].memory > 100 * 2**20
    server.suspend()
    den.ask(actions.Unshare())
    assert not server.is_running()
    with pytest.raises(openai.APIError, match=f"{den.name} stopped sharing its CPU"):
        list(stream)
    den.ask(actions.Share("cpu"))
    catch_up(user, den)
    assert say(user.app) and loaded(user)[0].bytes_sent == 0


def test_it_dies_with_its_node(den, user):
    say(user.app)
    server = server_of(den)
    den.node.kill()
    until(lambda: not server.is_running() or server.status() == psutil.STATUS_ZOMBIE)


def test_a_crash_is_told_in_each_clients_format_and_the_next_request_works(den, user):
    wanted = say(user.app)
    stream = say(user.app, tokens=8000, stream=True)
    next(stream)
    server_of(den).send_signal(11)
    with pytest.raises(openai.APIError, match=r"llama-server on den-\d+ stopped \(SIGSEGV.*loads the model again"):
        list(stream)
    assert say(user.app) == wanted


def test_a_client_that_hangs_up_stops_the_generation(den, user, smol):
    add_model(user, smol)
    with say(user.app, "smol", tokens=8000, stream=True) as stream:
        next(stream)
    assert say(user.app, "smol", tokens=1)  # it has one slot, and those tokens would take many minutes


def test_an_upload_that_is_interrupted_goes_on_and_a_damaged_one_is_never_used(den, user, gguf):
    wanted, size = say(user.app), (gguf / "toy.gguf").stat().st_size
    (whole,) = kept(den)
    assert loaded(user)[0].bytes_sent == size
    for start in (whole.read_bytes()[:1_000_000], bytes(1_000_000)):
        user.ask(actions.UnloadModel())
        until(lambda: not leases(den))
        whole.unlink()
        whole.with_suffix(".part").write_bytes(start)
        if any(start):
            assert say(user.app) == wanted and loaded(user)[0].bytes_sent == size - len(start)
    with pytest.raises(openai.BadRequestError, match="does not have the model's hash"):
        say(user.app)
    assert say(user.app) == wanted and kept(den) == [whole]


def test_the_owner_sees_limits_and_clears_models_and_unpairing_deletes_them(den, user, gguf):
    add_model(user, gguf / "parts-00002-of-00003.gguf")
    assert say(user.app, "parts") == say(user.app)
    (use,) = den.json("cache")["borrowers"]
    assert (use["models"], use["size"]) == (2, sum(file.stat().st_size for file in kept(den))) and len(kept(den)) == 4
    assert user.json("cache")["lenders"][0]["models"] == 2
    user.ask(actions.UnloadModel())
    until(lambda: not leases(den))
    den.cli("cache", "--size", "5M")
    assert len(kept(den)) == 1  # the one that was used last
    assert say(user.app, "parts") and len(kept(den)) == 3
    with pytest.raises(openai.InternalServerError, match=r"toy is 3.3 MB, which is 1.7 MB more than .* cache --size"):
        say(user.app)
    den.cli("cache", "--clear")
    assert kept(den) == [] and say(user.app, "parts")  # it is in memory
    user.ask(actions.UnloadModel())
    until(lambda: not leases(den))
    say(user.app)
    den.ask(actions.Unpair(user.name))
    assert list((den.home / "models").iterdir()) == []


def test_what_does_not_fit_says_by_how_much_before_any_upload(den, user, smol):
    add_model(user, smol, context=8192)
    den.cli("share", "cpu", "--memory", "300M")
    catch_up(user, den)
    assert "which is 115.2 MB more than CPU" in user.cli("models")
    with pytest.raises(openai.BadRequestError, match=r"about 415.2 MB with a context of 8,192 tokens.* 115.2 MB more"):
        say(user.app, "smol")
    den.cli("share", "cpu", "--memory", "600M")
    catch_up(user, den)
    with user.borrow() as gpu:
        held = gpu.xp.ones(2**25)
        gpu.synchronize()
        with pytest.raises(openai.BadRequestError, match=r"MB more than is free on CPU"):
            say(user.app, "smol")
        assert kept(den) == [] and held.shape
        add_model(user, smol)
        den.cli("share", "cpu", "--memory", "700M")
        catch_up(user, den)
        assert say(user.app, "smol", 1) and loaded(user)[0].context == 4096  # half of what it would like


def test_an_idle_model_makes_way_for_a_program_and_for_another_model(den, user, gguf):
    den.cli("share", "cpu", "--memory", "300M")
    catch_up(user, den)
    add_model(user, gguf / "toy.gguf", "other")
    wanted = say(user.app)
    assert say(user.app, "other") == wanted and [each.model for each in leases(den)] == ["other"]
    with user.borrow() as gpu:
        assert len(leases(den)) == 2
        assert gpu.xp.ones(2**25).sum().item() == 2**25 and [each.model for each in leases(den)] == [None]
    until(lambda: not leases(den))
    den.cli("share", "cpu", "--memory", "none", "--leases", "1")
    catch_up(user, den)
    say(user.app)
    with user.borrow(), pytest.raises(openai.InternalServerError, match="is busy"):
        say(user.app)
    assert "unloaded the idle model to make room" in den.cli("log")


def started_with(machine, tmp_path, patch, name="den"):
    """A node that first runs some Python."""
    (folder := tmp_path / "patch").mkdir()
    (folder / "sitecustomize.py").write_text(f"import sys\nif 'serve' in sys.orig_argv:\n    {patch}\n")
    den = machine(name, start=False)
    den.forks = None
    den.variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    return den


@pytest.fixture
def patched(machine, tmp_path, gguf):
    with contextlib.ExitStack() as stack:

        def pair(patch):
            den, user = lending_models(started_with(machine, tmp_path, patch)), machine("laptop")
            user.attach_to(den)
            add_model(user, gguf / "toy.gguf")
            return den, user, stack.enter_context(client_of(user))

        yield pair


def test_an_idle_model_is_unloaded_after_a_while(patched):
    den, _, app = patched("import neargpu.protocol.limits as limits; limits.IDLE_MODEL_S = 1")
    wanted = say(app)
    until(lambda: not leases(den))
    assert "The model was idle" in den.cli("log") and say(app) == wanted


def test_a_full_disk_is_told_before_the_upload(patched, tmp_path):
    reserve = shutil.disk_usage(tmp_path).free + 20 * DISK_RESERVE_BYTES
    den, _, app = patched(f"import neargpu.protocol.limits as limits; limits.DISK_RESERVE_BYTES = {reserve}")
    with pytest.raises(openai.InternalServerError, match=r"disk of den-\d+ is too full for toy. Its owner must free"):
        say(app)
    assert kept(den) == []


def test_a_lender_of_the_older_release_is_named(patched):
    _, user, app = patched("import neargpu.protocol.version as version; version.PROBE_FEATURES = ()")
    with pytest.raises(openai.InternalServerError, match=r"too old for language models. Update NearGPU on den"):
        say(app)
    assert "Update NearGPU on den" in user.cli("models")


def test_a_pause_holds_an_answer_and_then_unloads_the_model(patched, tmp_path):
    owner = tmp_path / "the owner is here"
    patch = (
        f"import os, neargpu.devices.inventory as i; i.Inventory.owner_uses = lambda *_: os.path.exists({str(owner)!r})"
    )
    den, user, app = patched(patch)
    den.cli("share", "cpu", "--pause")
    stream = say(app, tokens=8000, stream=True)
    next(stream)
    owner.touch()
    server = server_of(den)
    until(lambda: server.status() == psutil.STATUS_STOPPED and loaded(user)[0].state == "paused")
    owner.unlink()
    until(lambda: server.status() != psutil.STATUS_STOPPED)
    assert all(next(stream).choices for _ in range(20))
    stream.close()
    owner.touch()
    until(lambda: not leases(den))


def test_a_model_that_llama_cpp_refuses_gives_its_words(den, user, gguf, tmp_path):
    (odd := tmp_path / "odd.gguf").write_bytes((gguf / "toy.gguf").read_bytes().replace(b"llama", b"yak77"))
    add_model(user, odd)
    with pytest.raises(openai.InternalServerError, match=r"could not load odd: .*unknown model architecture: 'yak77'"):
        say(user.app, "odd")
    until(lambda: not leases(den))


def test_a_lender_without_the_engine_is_told_how_to_get_it(pair, gguf):
    lender, user = pair
    add_model(user, gguf / "toy.gguf")
    assert "has no llama.cpp. Its owner should click Install" in user.attempt("chat", "toy", "Hi").stderr
    assert "no llama-server at" in lender.attempt("settings", "--llama-server", gguf).stderr
    assert "is not a llama-server" in lender.attempt("settings", "--llama-server", shutil.which("true")).stderr
    assert str(SERVER.resolve()) in lender.cli("settings", "--llama-server", SERVER.parents[1])
    catch_up(user, lender)
    with client_of(user) as app:
        assert say(app)


def test_ones_own_device_reads_the_file_where_it_is(den, gguf):
    den.cli("attach", "local")
    add_model(den, gguf / "parts-00001-of-00003.gguf")
    with client_of(den) as app:
        assert say(app, "parts") and kept(den) == [] and loaded(den)[0].peer == "local"


@pytest.mark.calm  # lavapipe takes half a minute over its shaders, on a machine that does nothing else
def test_a_gpu_through_vulkan(machine, gguf, lavapipe):
    den, user = machine("den", start=False), machine("laptop")
    den.variables |= lavapipe | {"GGML_VK_VISIBLE_DEVICES": "0", "LP_NUM_THREADS": "1"}
    user.attach_to(lending_models(den), "webgpu:0")
    add_model(user, gguf / "toy.gguf", context=256)
    with client_of(user) as app:
        on_the_gpu = say(app)
        assert "Vulkan0" in (server := server_of(den)).cmdline()
        assert any("lvp" in each.path for each in server.memory_maps())
        assert [each.sandbox.gaps for each in den.ask(actions.GetStatus()).shared] == [[]]
        user.ask(actions.Detach())
        user.attach_to(den)
        assert say(app) == on_the_gpu and "none" in until(lambda: len(leases(den)) == 1 and server_of(den)).cmdline()


def test_after_the_owners_end_an_app_keeps_away(den, user):
    say(user.app)
    den.cli("end", leases(den)[0].id)
    until(lambda: not loaded(user))
    with pytest.raises(openai.InternalServerError, match="ended this lease"):
        say(user.app)
    assert not leases(den)


def test_a_borrower_who_breaks_the_protocol_loses_only_that_lease(den, user):
    file = {"sha256": "a" * 64, "size": 4}
    load = {
        "type": "Load",
        "name": "x",
        "files": [file],
        "context": 9,
        "least_context": 9,
        "fixed_bytes": 0,
        "token_bytes": 0,
    }
    cases = {
        "Ask came out of turn": [Ask(1, "/v1/messages", 2)],
        "starts with Load": [Piece(b"GGUF")],
        "does not fit its file": [load, Piece(b"too long")],
        "sha256": [load | {"files": [file | {"sha256": "../" * 21 + "a"}]}],
        "slots": [load | {"slots": 10**6}],
        "route": [{"type": "Ask", "stream": 1, "route": "/props", "size": 2}],
    }
    for words, messages in cases.items():
        connection, _ = open_lease(user, Open(VERSIONS, [*FEATURES], engines=["llama"]))
        with connection:
            connection.sendall(b"".join(pack(CALLS, at, payload=encode(each)) for at, each in enumerate(messages, 1)))
            assert words in str(reason_for_ending(connection))
    assert say(user.app) and len(leases(den)) == 1
