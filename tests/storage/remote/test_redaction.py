import base64
import json
import logging
import traceback
from pathlib import Path

import pytest
import servers
from helpers import state_after
from servers import SECRET, numbers

import feedline as fl
from feedline.storage.paths import expand
from feedline.storage.remote.redaction import public

LOGINS = {
    "userinfo": ("http://me:{secret}@{host}/a.tar", {}),
    "signature": ("http://{host}/a.tar?X-Amz-Signature={secret}&X-Amz-Expires=60", {}),
    "bare query": ("http://{host}/a.tar?{secret}", {}),
    "header": ("http://{host}/a.tar", {"headers": {"Authorization": f"Bearer {SECRET}"}}),
}


def failure(action):
    with pytest.raises((OSError, ValueError)) as caught:
        action()
    assert caught.value.__context__ is None or SECRET not in repr(caught.value.__context__)
    return "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("login", LOGINS)
@pytest.mark.parametrize("read", [fl.read, fl.stream])
def test_credentials_reach_the_server_and_nothing_else(read, login, web, tar, caplog, cache_folder):
    caplog.set_level(logging.DEBUG)
    pattern, options = LOGINS[login]
    url, options = pattern.format(secret=SECRET, host=web.url[7:]), options | {"retries": 1}
    web.put("a.tar", tar(range(3)))
    dataset = read(url, storage_options=options)
    cached = read(url, storage_options=options, cache=fl.DiskCache(cache_folder / "copies"))
    assert numbers(dataset) == numbers(cached) == [0, 1, 2]
    basic = base64.b64encode(f"me:{SECRET}".encode()).decode()
    assert all(SECRET in str(request) or basic in str(request) for request in web.requests)

    (file,) = expand(url, bool, storage_options=options)
    seen = [json.dumps(state_after(dataset, 1)), repr(dataset), dataset.describe(), repr(vars(file))]
    for status in (403, 404, 503):
        for action in (lambda: list(dataset), lambda: read(url, fl.Tar(), storage_options=options)):
            web.faults += [status] * 100  # A read of many samples that fails is tried again, one sample at a time.
            seen.append(failure(action))
            web.faults.clear()
    web.put("a.tar", b"damaged" * 200)
    seen += [failure(lambda: list(dataset)), failure(lambda: list(read(url, storage_options=options))), caplog.text]
    seen += [f"{path} {path.read_bytes()}" for path in cache_folder.rglob("*") if path.is_file()]
    assert not [text for text in seen if SECRET in text or basic in text]


def test_a_redirect_gets_no_token_and_its_signature_stays_private(web, tar):
    with servers.Web() as other:
        web.redirects["a.tar"] = other.put("blob", tar([1])) + "?sig=a%2Fsignature"
        dataset = fl.stream(f"{web.url}/a.tar", storage_options=LOGINS["header"][1])
        assert numbers(dataset) == [1]
        assert {(path, token) for path, _, token in other.requests} == {("/blob?sig=a%2Fsignature", None)}
        other.faults.append(403)
        assert "signature" not in failure(lambda: list(dataset)).splitlines()[-1]


@pytest.mark.parametrize("scheme", ["unknown", "simplecache::http"])
def test_a_url_that_cannot_be_used_shows_no_credentials(scheme, web):
    url = f"{scheme}://me:{SECRET}@{web.url[7:]}/a.tar?sig={SECRET}"
    assert SECRET not in failure(lambda: fl.stream(url))


def test_a_url_in_a_path_object_shows_no_credentials(web):
    path = Path(f"http://me:{SECRET}@{web.url[7:]}/a.tar?sig={SECRET}")
    message = failure(lambda: fl.stream(path))
    assert "as a str" in message and SECRET not in message


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://me:p@ss@host:8080/a.tar?x=1", "https://host:8080/a.tar"),
        ("https://token@host/a.tar", "https://host/a.tar"),
        ("s3://key:se/cret@bucket/a.tar", "s3://bucket/a.tar"),
        ("az://box/a.tar?sv=1&sig=2", "az://box/a.tar"),
        ("https://host:8080/a@b.tar", None),
        ("abfs://box@account.dfs.core.windows.net/a.tar", None),
        ("hf://datasets/team/data@v1/a.tar", None),
        ("s3://bucket/a?.tar", None),
    ],
)
def test_public(url, shown):
    assert public(url) == (shown or url)
