import logging
import os
import ssl
import subprocess
import threading

import numpy as np
import pytest
import servers
from helpers import restored, state_after
from servers import numbers

import feedline as fl
from feedline.storage.paths import expand
from feedline.storage.ranges import read_ranges
from feedline.storage.remote import store


def starts(web):
    return [int(wanted.removeprefix("bytes=").partition("-")[0]) for _, wanted, _ in web.requests]


@pytest.mark.parametrize("read", [fl.read, fl.stream])
def test_a_state_moves_from_a_disk_to_a_server(read, web, tar, tmp_path, settings):
    for shard in range(3):
        data = tar(range(shard * 20, shard * 20 + 20))
        web.put(f"{shard}.tar", data)
        (tmp_path / f"{shard}.tar").write_bytes(data)
    local = read(tmp_path / "*.tar")
    with restored(read(web.url + "/{0..2}.tar"), state_after(local, 17), **settings) as loader:
        assert list(loader) == list(local)[17:]


def test_local_and_remote_files_mix(web, tar, tmp_path):
    (tmp_path / "b.tar").write_bytes(tar([1]))
    paths = [web.put("a.tar", tar([0])), tmp_path / "b.tar", web.put("c d#.tar", tar([2]))]
    assert numbers(fl.read(paths)) == numbers(fl.stream(paths)) == [0, 1, 2]


def test_https_checks_the_certificate(loopback, tar, tmp_path):
    pem = tmp_path / "server.pem"
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*make.split(), "-keyout", pem, "-out", pem], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pem)
    with servers.Web(context) as server:
        url = server.put("a.tar", tar([7]))
        with pytest.raises(fl.StorageError, match="certificate"):
            fl.stream(url)
        assert numbers(fl.stream(url, storage_options={"ssl": ssl.create_default_context(cafile=pem)})) == [7]


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_a_cut_body_and_two_503s_lose_nothing_and_go_on_from_the_byte_reached(mode, web, tar, caplog):
    data = tar(range(100), mode)
    dataset = fl.stream(web.put("a.tar" if mode == "w" else "a.tgz", data))
    web.requests.clear()
    web.faults += ["cut", 503, 503]
    with caplog.at_level(logging.INFO, "feedline"):
        assert numbers(dataset) == list(range(100))
    assert starts(web) == [0, *[len(data) // 2] * 3]
    assert caplog.text.count("again") == 3


def test_progress_renews_the_retries(web, tar):
    dataset = fl.stream(web.put("a.tar", tar(range(100))), storage_options={"retries": 1})
    web.faults += ["cut"] * 3
    assert numbers(dataset) == list(range(100))


def test_pauses_grow_and_obey_the_server(web, tar, monkeypatch):
    pauses = []

    async def note(seconds):
        pauses.extend([seconds] if seconds else [])

    monkeypatch.setattr(store.asyncio, "sleep", note)
    web.faults += [503, 500, 502, 429]
    assert numbers(fl.stream(web.put("a.tar", tar([1])))) == [1]
    assert pauses[0] <= pauses[1] <= pauses[2] < pauses[3] == 1


def test_a_server_that_stays_down_is_an_error_that_cannot_be_skipped(web, tar):
    dataset = fl.stream(web.put("a.tar", tar([1])), storage_options={"retries": 2}).skip_errors(10)
    web.faults += [503] * 10
    with pytest.raises(fl.StorageError, match=r"a\.tar cannot be read.*503.*attempts: 3"):
        list(dataset)


@pytest.mark.parametrize(("status", "error"), [(404, FileNotFoundError), (403, fl.StorageError)])
def test_a_refusal_fails_at_once(status, error, web):
    web.faults += [status] * 10
    with pytest.raises(error, match=r"a\.tar"):
        fl.stream(f"{web.url}/a.tar", fl.Tar())
    assert len(web.requests) == 1


def test_a_stall_times_out(web, tar):
    dataset = fl.stream(web.put("a.tar", tar(range(9))), storage_options={"timeout": 0.5, "retries": 0})
    web.faults.append("stall")
    with pytest.raises(fl.StorageError, match=r"a\.tar cannot be read: timed out after 0.5 s"):
        list(dataset)


def test_a_stall_is_tried_again(web, tar):
    dataset = fl.stream(web.put("a.tar", tar(range(9))), storage_options={"timeout": 0.3})
    web.faults.append("stall")
    assert numbers(dataset) == list(range(9))


@pytest.mark.parametrize("read", [fl.read, fl.stream])
@pytest.mark.parametrize(("data", "message"), [([2], "changed"), (range(50), "changed"), (None, "is no longer there")])
def test_a_changed_object_is_an_error(read, data, message, web, tar):
    dataset = read(web.put("a.tar", tar([1])))
    web.put("a.tar", data and tar(data))
    with pytest.raises(fl.StorageError, match=rf"a\.tar {message}"):
        list(dataset)


def test_halves_of_two_versions_are_never_joined(web, tar):
    dataset, other = fl.stream(web.put("a.tar", tar(range(10, 20)))), tar(range(20, 30))
    web.faults += ["cut", lambda: web.files.update({"a.tar": other})]
    with pytest.raises(fl.StorageError, match="changed"):
        next(iter(dataset))


def test_an_index_is_kept_for_a_version_whatever_the_signature(web, tar):
    url = web.put("a.tar", tar([1]))
    fl.read(url + "?X-Amz-Signature=1")
    web.requests.clear()
    assert len(fl.read(url + "?X-Amz-Signature=2")) == 1
    assert [wanted for _, wanted, _ in web.requests] == ["bytes=0-0"]


@pytest.mark.parametrize("cached", [False, True])
def test_with_no_version_nothing_old_is_trusted(cached, web, tar, tmp_path):
    web.gives_versions = False
    for data in ([1], [2, 3]):  # of one size
        cache = fl.DiskCache(tmp_path / "copies") if cached else None
        assert numbers(fl.read(web.put("a.tar", tar(data)), cache=cache)) == data


def test_a_server_without_ranges_sends_each_file_once(web, tar):
    web.serves_ranges = False
    web.faults += [None, "cut"]
    dataset = fl.read(web.put("a.tar", tar(range(50))))
    assert [int(dataset[index]["cls"]) for index in (40, 3, 20)] == [40, 3, 20]
    assert len(web.requests) == 3


def test_near_ranges_share_a_request_and_far_ones_run_at_once(web):
    data = os.urandom(3_000_000)
    files = expand(web.put("a", data), bool)
    web.requests.clear()
    meeting = threading.Barrier(3, timeout=20)

    def meet():
        meeting.wait()

    web.faults += [meet] * 3
    offsets = np.array([0, 500, 9000, 1_000_000, 1_000_100, 2_999_990])
    parts = read_ranges(files, np.zeros(6, np.int64), offsets, np.full(6, 10))
    assert parts == [data[offset : offset + 10] for offset in offsets]
    assert sorted(starts(web)) == [0, 1_000_000, 2_999_990]


def test_files_are_indexed_side_by_side(web, tar):
    urls = [web.put(f"{number}.tar", tar([number])) for number in range(40)]
    meeting = threading.Barrier(4, timeout=20)

    def meet():
        meeting.wait()

    web.faults += [None] * len(urls) + [meet] * 4
    assert numbers(fl.read(urls)) == list(range(40))
    assert not meeting.broken


def test_an_open_file_seeks_like_a_local_one(web):
    data = os.urandom(10_000_000)
    (file,) = expand(web.put("a", data), bool)
    with file.open() as source:
        for offset, size in [(9_999_990, 100), (5, 10), (70_000, 5_000_000), (69_000, 10), (10_000_005, 1)]:
            source.seek(offset)
            assert source.read(size) == data[offset : offset + size]
        source.seek(-8, os.SEEK_END)
        assert source.read() == data[-8:]


def test_an_empty_file_has_no_bytes(web):
    (file,) = expand(web.put("a", b""), bool)
    with file.open() as source:
        assert (file.size, source.read()) == (0, b"")


@pytest.mark.parametrize(
    ("path", "options", "message"),
    [
        ("*.tar", {}, "HTTP cannot list"),
        ("a.tar", {"storage_options": {"timeout": 0}}, "timeout"),
        ("a.tar", {"storage_options": {"retries": -1}}, "retries"),
        ("a.tar", {"cache": "folder"}, "DiskCache"),
    ],
)
def test_bad_arguments(path, options, message, web):
    with pytest.raises((ValueError, TypeError), match=message):
        fl.stream(f"{web.url}/{path}", **options)
