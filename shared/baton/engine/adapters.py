"""The LoRA adapters that a rank holds, by digest, and which of them its device has."""

from pathlib import Path

from baton.errors import SetupError
from baton.loading.adapter import read_adapter
from baton.models.adapters import AdapterPool, PackedAdapter


class HeldAdapters:
    def __init__(self, pool: AdapterPool) -> None:
        self.packed: dict[str, PackedAdapter] = {}
        self._pool = pool
        self._placed: dict[int, str] = {}

    def read(self, folder: Path, digest: str | None = None) -> str:
        """Hold the adapter in a folder, which must have `digest` if that is given.

        It takes a while, and is safe beside the steps. Raises SetupError.
        """
        stored = read_adapter(folder, self._pool.largest_file)
        if digest not in (None, stored.digest):
            raise SetupError("Its files have changed since it was loaded: load it again.")
        if stored.digest not in self.packed:
            self.packed[stored.digest] = self._pool.pack(stored)
        return stored.digest

    def drop(self, digest: str) -> None:
        self.packed.pop(digest, None)

    def bring(self, digests: dict[int, str]) -> None:
        """Copy to each place the adapter that a step needs there, unless it is there already."""
        for place, digest in digests.items():
            if self._placed.get(place) != digest:
                self._pool.put(place, self.packed[digest])
                self._placed[place] = digest
