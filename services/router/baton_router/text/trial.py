"""Compiles a client's grammar in another process, before any worker sees it.

A small schema can overflow llguidance's stack or exhaust its memory, which ends the process that
compiles it: a chain of 2,000 references will do, or a `minItems` of a billion.
"""

import atexit
import contextlib
import hashlib
import resource
import signal
import struct
import subprocess
import sys
import threading
import time
from typing import IO

_CPU_SECONDS = 3
_MEMORY_BYTES = 2**30
_STACK_BYTES = 2**21  # less than a worker's threads have
_REMEMBERED = 4096
# A process that compiled for longer may have kept much of its memory, and the next trial needs it.
_RETIRE_AFTER_S = 0.5
_LENGTH = struct.Struct("<I")

_passed: set[bytes] = set()
_idle: list[subprocess.Popen[bytes]] = []  # never more than the threads that call `fault`


def has_passed(grammar: str) -> bool:
    return _digest(grammar) in _passed


def fault(grammar: str) -> str | None:
    """Why the grammar cannot be used, if it cannot. Blocks while a new one compiles."""
    if has_passed(grammar):
        return None
    process, start = _take_process(), time.monotonic()
    assert process.stdin and process.stdout
    with contextlib.suppress(BrokenPipeError):
        _write(process.stdin, grammar)
    verdict = _read(process.stdout)
    if verdict is not None and time.monotonic() - start < _RETIRE_AFTER_S:
        _idle.append(process)
    else:
        _retire(process)
    if verdict is None:
        if process.returncode > 0:
            raise RuntimeError(f"The grammar trial exited with {process.returncode}")
        return "it is too large or too deep to compile"
    if verdict:
        return verdict
    if len(_passed) >= _REMEMBERED:
        _passed.clear()
    _passed.add(_digest(grammar))
    return None


def _digest(grammar: str) -> bytes:
    return hashlib.sha256(grammar.encode()).digest()


def _take_process() -> subprocess.Popen[bytes]:
    with contextlib.suppress(IndexError):
        while (process := _idle.pop()).poll() is not None:
            _retire(process)
        return process
    return subprocess.Popen(
        # -P keeps this folder off the path, where its modules would hide the standard library's.
        [sys.executable, "-P", __file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,  # a panic may quote the grammar
        start_new_session=True,  # so that Ctrl-C fails no request while the router drains
    )


def _retire(process: subprocess.Popen[bytes]) -> None:
    """It exits at the end of its input, which also comes if the router dies."""
    with contextlib.suppress(BrokenPipeError), process:
        pass
    process.wait()


@atexit.register
def _retire_all() -> None:
    while _idle:
        _retire(_idle.pop())


def _write(pipe: IO[bytes], text: str) -> None:
    data = text.encode()
    pipe.write(_LENGTH.pack(len(data)) + data)
    pipe.flush()


def _read(pipe: IO[bytes]) -> str | None:
    """None once the other end is gone."""
    header = pipe.read(_LENGTH.size)
    return pipe.read(*_LENGTH.unpack(header)).decode() if header else None


def _main() -> None:
    from llguidance import LLMatcher

    def serve() -> None:
        while (grammar := _read(sys.stdin.buffer)) is not None:
            signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS)  # its signal ends the process
            try:
                message = LLMatcher.validate_grammar(grammar)
            except BaseException as error:  # a panic in Rust is not an Exception
                message = f"it does not compile: {error}"
            signal.setitimer(signal.ITIMER_PROF, 0)
            # The lines after the first few quote the grammar, which the client has never seen.
            _write(sys.stdout.buffer, message.partition("\n   1 |")[0][:300])

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError):  # macOS refuses
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    threading.stack_size(_STACK_BYTES)
    thread = threading.Thread(target=serve)
    thread.start()
    thread.join()


if __name__ == "__main__":
    _main()
