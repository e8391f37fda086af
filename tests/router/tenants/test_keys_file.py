import asyncio
import hashlib
import itertools
import json

import pytest
import yaml

from baton.errors import SetupError
from baton_router.tenants import directory
from baton_router.tenants.directory import Directory
from baton_router.tenants.keys_file import MAX_BYTES, Tenant, digest, parse
from tests.router.scripted import until

HASHED = f"sha256:{hashlib.sha256(b'second').hexdigest()}"
FILE = f"""\
version: 1
tenants:
  - name: search  # équipe
    keys: [SECRET, "{HASHED}"]
    models: [m]
    weight: 2.5
    best_priority: -10
    max_concurrent_requests: 32
    tokens_per_minute: 600000
    cache_group: agents
  - name: no
    keys:
      - 0123
"""
SEARCH = Tenant(
    name="search",
    keys=("SECRET", HASHED),
    models=("m",),
    weight=2.5,
    best_priority=-10,
    max_concurrent_requests=32,
    tokens_per_minute=600_000,
    cache_group="agents",
)
AS_JSON = yaml.safe_load(FILE.replace("0123", '"0123"').replace("name: no", 'name: "no"'))


@pytest.mark.parametrize(
    "data",
    [
        FILE.encode(),
        FILE.replace("version: 1", "version: 1.0").replace(": 32", ": 32.0").encode(),
        FILE.replace("\n", "\r\n").encode("utf-8-sig"),
        FILE.encode("utf-16"),
        FILE.replace("SECRET,", "SECRET ,").replace("600000", '"600000"').encode(),
        FILE.replace("\n", "\t\n").encode(),
        json.dumps(AS_JSON).encode(),
        json.dumps(AS_JSON, indent="\t").encode(),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(data):
    tenants, owners = parse(data, "keys.yaml")
    assert tenants == (SEARCH, Tenant(name="no", keys=("0123",)))
    keys = {b"SECRET": "search", b"second": "search", b"0123": "no"}
    assert owners == {digest(key): name for key, name in keys.items()}


def test_tenants_can_share_settings_through_an_anchor():
    text = "version: 1\ntenants: [&a {name: a, keys: [x], weight: 3}, {<<: *a, name: b, keys: [y]}]"
    assert parse(text.encode(), "")[0][1] == Tenant(name="b", keys=("y",), weight=3)


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        ("version: 1", "", "must have `version: 1`"),
        ("version: 1", "version: 2", "reads only `version: 1`"),
        ("weight", "wieght", r"tenants\[0\]: a field is unknown.*Was weight meant"),
        ("weight", "SECRET", "a field is unknown"),
        ("2.5", "0", r"tenants\[0\].weight"),
        ("2.5", "nan", r"tenants\[0\].weight"),
        ("600000", "600,000", "tokens_per_minute: write a number"),
        ("600000", "", "line 9: this field has no value"),
        ("[m]", "m", "models: write a list"),
        ("  - name: no", "    name: no", "line 11: this field is set twice"),
        ("name: no", "name: search", "two tenants are named search"),
        ("name: no", "name: 'a '", "a name has"),
        ("0123", "SECRET", "key 1 of no is also a key of search"),
        ("0123", "''", "key 1 of no must be ASCII"),
        ("0123", "Bearer SECRET", "key 1 of no must be ASCII"),
        ("0123", "sha256:SECRET", "64 hexadecimal digits"),
        ("0123", f"sha256:{hashlib.sha256().hexdigest()}", "an empty key"),
        ("0123", "*SECRET", "line 13.*not YAML"),
        ("0123", "!!int SECRET", "not YAML"),
        ("0123", "[" * 900 + "]" * 900, "nested too deeply"),
        ("0123", "x" * MAX_BYTES, "over the limit"),
    ],
    ids=lambda text: text[:20],
)
def test_a_mistake_is_placed_and_no_key_is_quoted(old, new, problem):
    with pytest.raises(SetupError, match=rf"^--keys-file keys\.yaml: .*{problem}") as refusal:
        parse(FILE.replace(old, new).encode(), "keys.yaml")
    assert "SECRET" not in str(refusal.value)


def test_no_cache_salt_leads_into_anothers_cache():
    tenants = [Tenant(name=name, keys=()) for name in ("default", "a", "ab")]
    tenants.append(Tenant(name="c", keys=(), cache_group="a"))
    salts = {"", "b", "\0", *(tenant.salted(salt) for tenant in tenants for salt in ("", "b"))}
    found = [tenant.salted(salt) for tenant, salt in itertools.product(tenants, salts)]
    assert len(set(found)) == len(found)
    assert tenants[0].salted("b") == "b"


def test_a_missing_file_stops_the_start(tmp_path):
    with pytest.raises(SetupError, match=r"--keys-file .*No such file"):
        Directory((), str(tmp_path / "none"))


@pytest.mark.anyio
async def test_changes_apply_live_and_a_bad_file_changes_nothing(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(directory, "POLL_S", 0.005)
    (path := tmp_path / "keys.yaml").write_text(FILE)
    keys = Directory(("flagged",), str(path))
    search = keys.find(digest(b"SECRET"))
    watching = asyncio.create_task(keys.watch())

    path.write_text(FILE.replace("SECRET", "rotated").replace(": 32", ": 4"))
    await until(lambda: not keys.find(digest(b"SECRET")))
    assert keys.find(digest(b"rotated")) is search and search.tenant.max_concurrent_requests == 4

    for spoil in (lambda: path.write_text("")), path.unlink:
        spoil()
        await until(lambda: not keys.is_current)
        assert keys.find(digest(b"rotated")) is search
        path.write_text(FILE.replace("SECRET", "rotated"))
        await until(lambda: keys.is_current)
    assert caplog.text.count("The keys stay as they were") == 2

    path.write_text("version: 1\ntenants: []")
    await until(lambda: not keys.find(digest(b"rotated")))
    assert keys.needs_key and keys.find(digest(b"flagged")).tenant.name == "default"
    watching.cancel()
