"""One rank's share of the host tier's blocks.

They are a file in memory, so the first rank can map every rank's and write whole pages to disk.
"""

import mmap
import os


class Blocks:
    def __init__(self, descriptor: int, block_bytes: int) -> None:
        self.descriptor = descriptor
        self.block_bytes = block_bytes
        self.memory = memoryview(mmap.mmap(descriptor, 0))

    @classmethod
    def create(cls, count: int, block_bytes: int) -> "Blocks":
        descriptor = os.memfd_create("baton-host-tier")
        os.ftruncate(descriptor, (count + 1) * block_bytes)  # ids run from 1
        return cls(descriptor, block_bytes)

    @classmethod
    def of_process(cls, pid: int, descriptor: int, block_bytes: int) -> "Blocks":
        return cls(os.open(f"/proc/{pid}/fd/{descriptor}", os.O_RDWR), block_bytes)

    def views(self, blocks: list[int], size: int) -> list[memoryview]:
        """The first `size` bytes of these blocks."""
        width = self.block_bytes
        return [
            self.memory[block * width : block * width + min(size - nth * width, width)]
            for nth, block in enumerate(blocks)
            if nth * width < size
        ]
