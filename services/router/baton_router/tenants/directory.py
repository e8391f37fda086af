"""Finds the tenant of a key, and follows the keys file as it changes."""

import asyncio
import logging
from pathlib import Path

from baton.errors import SetupError
from baton_router.tenants.account import Account
from baton_router.tenants.keys_file import DEFAULT, MAX_BYTES, Tenant, digest, parse

log = logging.getLogger(__name__)

POLL_S = 0.5


def everyone() -> Account:
    return Account(Tenant(name=DEFAULT, keys=()), is_everyone=True)


class Directory:
    def __init__(self, api_keys: tuple[str, ...], path: str | None) -> None:
        self.path = path
        self.needs_key = bool(api_keys) or path is not None
        self.is_current = True  # false while the file on disk cannot be used
        self.accounts = {} if path is not None else {DEFAULT: everyone()}
        self._flagged = {digest(key.encode()): DEFAULT for key in api_keys}
        self._owners = self._flagged
        self._data = b""
        if path is not None:
            self._data = self._read()
            self._use(*parse(self._data, path))

    def find(self, key_digest: bytes) -> Account | None:
        """The time that it takes can tell only of a digest, from which no key follows."""
        name = self._owners.get(key_digest)
        return self.accounts[name] if name else None

    def named(self, name: str) -> Account:
        """For work that was admitted earlier, so even of a tenant that has left the file."""
        return self.accounts.get(name) or Account(Tenant(name=name, keys=()))

    async def watch(self) -> None:
        """Runs until cancelled. It compares contents: a Secret's volume swaps links, not files."""
        last: bytes | str = self._data
        taken = last
        while self.path is not None:
            await asyncio.sleep(POLL_S)
            before, last = last, await asyncio.to_thread(self._look)
            # Half of a file that is being written may be valid, and lack tenants or their limits.
            if last == before != taken:
                taken = last
                await self._take(last, self.path)

    def _look(self) -> bytes | str:
        """The file, or why it cannot be read."""
        try:
            return self._read()
        except SetupError as error:
            return str(error)

    async def _take(self, data: bytes | str, path: str) -> None:
        try:
            if isinstance(data, str):
                raise SetupError(data)
            self._use(*await asyncio.to_thread(parse, data, path))
        except SetupError as error:
            self.is_current = False
            log.error("%s The keys stay as they were.", error)

    def _read(self) -> bytes:
        try:
            with Path(self.path or "").expanduser().open("rb") as file:
                return file.read(MAX_BYTES + 1)
        except OSError as error:
            raise SetupError(f"--keys-file {self.path}: {error.strerror}.") from None

    def _use(self, tenants: tuple[Tenant, ...], owners: dict[bytes, str]) -> None:
        accounts = {}
        flagged = [Tenant(name=DEFAULT, keys=())] if self._flagged else []
        for name, tenant in {each.name: each for each in (*flagged, *tenants)}.items():
            accounts[name] = self.accounts.get(name) or Account(tenant)
            accounts[name].tenant = tenant
        self.accounts, self._owners, self.is_current = accounts, self._flagged | owners, True
        log.info("read %d keys of %d tenants from %s", len(owners), len(tenants), self.path)
