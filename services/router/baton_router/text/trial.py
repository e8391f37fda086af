"""Compiles a client's grammar in a process of its own, before any worker sees it.

A small schema can overflow llguidance's stack or exhaust its memory, which ends the process that
compiles it: a chain of 2,000 references will do, or a `minItems` of a billion.
"""

import contextlib
import hashlib
import resource
import subprocess
import sys
import threading

_CPU_SECONDS = 3
_MEMORY_BYTES = 2**30
_STACK_BYTES = 2**21  # less than a worker's threads have
_REMEMBERED = 4096

_passed: set[bytes] = set()


def fault(grammar: str) -> str | None:
    """Why the grammar cannot be used, if it cannot. Blocks for about 50 ms on a new one."""
    digest = hashlib.sha256(grammar.encode()).digest()
    if digest in _passed:
        return None
    # -P keeps this folder off the path, where its modules would hide the standard library's.
    trial = subprocess.run(
        [sys.executable, "-P", __file__], input=grammar.encode(), capture_output=True
    )
    if trial.returncode > 0:
        raise RuntimeError(f"The grammar trial did not start: {trial.stderr.decode()}")
    if trial.returncode < 0:
        return "it is too large or too deep to compile"
    if trial.stdout:
        return trial.stdout.decode(errors="replace")
    if len(_passed) >= _REMEMBERED:
        _passed.clear()
    _passed.add(digest)
    return None


def _main() -> None:
    from llguidance import LLMatcher

    def compile() -> None:
        try:
            message = LLMatcher.validate_grammar(sys.stdin.buffer.read().decode())
        except BaseException as error:  # a panic in Rust is not an Exception
            message = f"it does not compile: {error}"
        # The lines after the first few quote the grammar, which the client has never seen.
        sys.stdout.buffer.write(message.partition("\n   1 |")[0][:300].encode())

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (_CPU_SECONDS, _CPU_SECONDS))
    with contextlib.suppress(ValueError):  # macOS refuses
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    threading.stack_size(_STACK_BYTES)
    thread = threading.Thread(target=compile)
    thread.start()
    thread.join()


if __name__ == "__main__":
    _main()
