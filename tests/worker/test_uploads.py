"""The upload cache on disk: whole and right, or a miss."""

import hashlib
import os
from types import SimpleNamespace

import pytest

from neargpu.protocol.limits import DISK_RESERVE_BYTES
from neargpu.protocol.uploads import hint_of
from neargpu.worker import uploads
from neargpu.worker.uploads import UploadCache

SIZE = 100_000


@pytest.fixture(autouse=True)
def disk(monkeypatch):
    disk = SimpleNamespace(free=DISK_RESERVE_BYTES + 100 * SIZE)
    monkeypatch.setattr(uploads.shutil, "disk_usage", lambda _: disk)
    return disk


def blob(number):
    return memoryview(bytes([number]) * SIZE)


def put(cache, number):
    if keeping := cache.keep(hint_of(blob(number)), SIZE):
        keeping.add(blob(number))
        keeping.finish()
    return bool(keeping)


def has(cache, number):
    data, found = blob(number), bytearray(SIZE)

    def write(offset, chunk):
        found[offset : offset + len(chunk)] = chunk

    recalled = cache.recall(hint_of(data) + hashlib.sha256(data).digest(), SIZE, write)
    assert not recalled or found == data
    return recalled


def next_day(folder, limit):
    for file in folder.iterdir():
        os.utime(file, (file.stat().st_mtime - 86400,) * 2)
    return UploadCache(folder, limit)


@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: b"x" + data[1:], lambda data: b""])
def test_a_damaged_entry_is_a_miss_and_is_removed(tmp_path, damage):
    cache = UploadCache(tmp_path, 10 * SIZE)
    assert put(cache, 1) and has(cache, 1) and not has(cache, 2)
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert not has(cache, 1) and not entry.exists()


def test_half_an_entry_has_no_name_and_is_cleared_up(tmp_path):
    cache = UploadCache(tmp_path, 10 * SIZE)
    killed = cache.keep(hint_of(blob(1)), SIZE)
    killed.add(blob(1)[:50_000])
    (tmp_path / "stray").touch()
    assert cache.hints() == b"" and not has(cache, 1)
    assert next_day(tmp_path, 10 * SIZE).hints() == b"" and [file.name for file in tmp_path.iterdir()] == ["stray"]
    killed.abandon()


def test_the_least_recently_used_goes_and_a_lease_never_pushes_out_its_own(tmp_path):
    first = UploadCache(tmp_path, 3 * SIZE)
    assert [put(first, number) for number in range(5)] == [True, True, True, False, False]
    second = next_day(tmp_path, 3 * SIZE)
    assert has(second, 0) and put(second, 7) and put(second, 8) and not put(second, 9)
    assert [number for number in range(10) if has(second, number)] == [0, 7, 8]


def test_it_leaves_room_on_the_disk_and_can_be_off(tmp_path, disk):
    disk.free = DISK_RESERVE_BYTES + SIZE - 1
    assert not put(UploadCache(tmp_path, 10 * SIZE), 1)
    disk.free += 1
    assert not put(UploadCache(tmp_path, 0), 1) and UploadCache(tmp_path, 0).hints() is None
    assert put(UploadCache(tmp_path, 10 * SIZE), 1)
