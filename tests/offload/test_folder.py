import hashlib
import random
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from baton.offload import files
from baton.offload.folder import Folder
from baton.protocol.tokens import pack

PAGE_TOKENS, PAGE_BYTES, SLOT_BYTES = 4, 1000, 1500


def folder_in(path, size=10**6, revision="a"):
    folder = Folder(path, size, {"revision": revision}, PAGE_TOKENS)
    folder.prepare()
    return folder


def state_of(tokens):
    ends = range(PAGE_TOKENS, len(tokens) + PAGE_TOKENS, PAGE_TOKENS)
    pages = [random.Random(str(tokens[:end])).randbytes(PAGE_BYTES) for end in ends]
    return pages, random.Random(str(tokens)).randbytes(SLOT_BYTES)


def write(folder, tokens, salt=""):
    pages, slot = state_of(tokens)
    data = [[memoryview(page)] for page in pages]
    return folder.write(salt, pack(tokens), data, [memoryview(slot)])


def has(folder, tokens, salt=""):
    """Whatever is read without an error must be right."""
    pages = [bytearray(PAGE_BYTES) for _ in state_of(tokens)[0]]
    slot = bytearray(SLOT_BYTES)
    try:
        folder.read(salt, pack(tokens), 0, [[memoryview(p)] for p in pages], [memoryview(slot)])
    except OSError:
        return False
    assert (pages, slot) == state_of(tokens)
    return True


def stored(folder):
    return sorted(folder.root.glob("*/*"))


def used(folder):
    return sum(path.stat().st_size for path in stored(folder))


def test_a_prefix_is_found_only_with_its_fingerprint_and_salt(tmp_path):
    tokens = list(range(10))
    write(folder_in(tmp_path), tokens, "salt")
    later, other = folder_in(tmp_path), folder_in(tmp_path, revision="b")
    (name,) = later.names()
    assert (later.describe(name).salt, later.describe(name).tokens) == ("salt", pack(tokens))
    assert not other.names() and not has(other, tokens, "salt") and not has(later, tokens)
    assert has(later, tokens, "salt")


def test_shared_pages_are_stored_once_and_only_the_owner_may_read_them(tmp_path):
    folder = folder_in(tmp_path)
    for last in 100, 101:
        write(folder, [*range(8), last])
    assert len(list(folder.root.glob("pages/*"))) == 2 + 2
    for path in folder.root, *folder.root.rglob("*"):
        assert not stat.S_IMODE(path.stat().st_mode) & 0o077


def flip(at):
    return lambda data: data[:at] + bytes([data[at] ^ 1]) + data[at:][1:]


DAMAGE = {
    "empty": lambda data: b"",
    "cut in the header": lambda data: data[:20],
    "cut at the end": lambda data: data[:-1],
    "zeroed": lambda data: bytes(len(data)),
    "another version": flip(8),
    "another key": flip(20),
    "another length": flip(44),
    "a bit of the data": flip(-5),
}


@pytest.mark.parametrize("kind", ["pages", "prefixes"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_costs_one_miss_and_the_next_write_mends_it(tmp_path, kind, damage):
    folder, tokens = folder_in(tmp_path), list(range(10))
    write(folder, tokens)
    for path in folder.root.glob(f"{kind}/*"):
        path.write_bytes(DAMAGE[damage](path.read_bytes()))
    assert not has(folder, tokens) and not folder.names()
    write(folder, tokens)
    assert has(folder, tokens)


def test_a_description_with_a_changed_token_is_not_believed(tmp_path):
    folder = folder_in(tmp_path)
    write(folder, [7] * 10)
    (path,) = folder.root.glob("prefixes/*")
    path.write_bytes(path.read_bytes().replace(pack([7, 7]), pack([7, 8]), 1))
    with pytest.raises(files.BadFile):
        folder.describe(path.name)


def test_the_prefix_used_longest_ago_goes_first_and_takes_no_page_of_another(tmp_path):
    folder, system = folder_in(tmp_path, 20_000), list(range(8))
    chats = [system + [100 + n] * 4 for n in range(20)]
    for chat in chats:
        write(folder, chat)
        write(folder, chats[0])
        assert used(folder) == folder.used <= 20_000
    names = folder.names()
    kept = [n for n, chat in enumerate(chats) if folder.name("", pack(chat)) in names]
    assert len(kept) > 3 and kept == [0, *range(21 - len(kept), 20)]
    assert all(has(folder, chats[n]) for n in kept)
    assert not write(folder, list(range(100))) and folder.names() == names


def test_workers_with_any_weights_share_one_bound_and_reset_only_their_own(tmp_path):
    folders = [folder_in(tmp_path, 30_000, revision) for revision in "aab"]

    def fill(nth):
        for n in range(30):
            write(folders[nth], [nth, n] * 5)

    with ThreadPoolExecutor() as pool:
        list(pool.map(fill, range(3)))
    assert 20_000 < used(folders[0]) <= 30_000
    for folder in folders:
        write(folder, [1, 2, 3])
    (stranger := folders[0].root / "pages/notes.txt").write_text("not Baton's")
    folders[0].clear()
    assert not folders[1].names() and has(folders[2], [1, 2, 3]) and stranger.exists()


def test_the_format_of_version_1_stays_as_it_is(tmp_path):
    """Whoever changes it must raise `files.VERSION`."""
    folder = folder_in(tmp_path)
    write(folder, list(range(6)), "salt")
    everything = b"".join(path.name.encode() + path.read_bytes() for path in stored(folder))
    assert (folder.root.name, hashlib.sha256(everything).hexdigest()[:16]) == (
        "baton-v1",
        "859fde413d7c9746",
    )
