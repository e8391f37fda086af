"""Starts Baton's processes by forking one that has already imported the libraries.

Importing torch, transformers and FastAPI takes seconds, and the tests start hundreds of processes.
After `install()`, `subprocess` forks for `sys.executable [-P] -m MODULE` if the module is Baton's
or the tests'. The result is a real child of its caller, with its own environment, descriptors and
exit status, and it imports Baton anew. Any other command, such as `-c`, gets a new interpreter.

Use a new interpreter to see what a process imports or what its command line shows.
"""

import atexit
import contextlib
import ctypes
import fcntl
import functools
import gc
import importlib
import json
import logging
import mmap
import os
import random
import runpy
import signal
import socket
import subprocess
import sys
import threading
import traceback
from pathlib import Path
from typing import NamedTuple

LIBRARIES = """
    aiohttp.web fastapi httpx huggingface_hub._snapshot_download jinja2.sandbox llguidance.numpy
    msgspec numpy.random PIL.Image prometheus_client psutil pydantic.v1 pytest redis.asyncio
    rich.live rich.table typer uvicorn uvloop transformers.models.auto.tokenization_auto
""".split()  # noqa: SIM905
# The first config class brings much of torch.distributed with it.
WORKER_LIBRARIES = ["torch", "transformers.models.llama.configuration_llama"]
# A library reads these as it is imported, so a process with other values cannot be forked.
READ_AT_IMPORT = ("HF_", "LD_", "PYTHON", "TRITON_")
PR_SET_CHILD_SUBREAPER = 36

_fork_exec = subprocess._fork_exec
_START_ENV = {}  # from before any test changed it
_lock = threading.Lock()
_kept = []  # objects that a forked process must never free


class Command(NamedTuple):
    arguments: list[str]  # those after the interpreter
    env: dict[str, str]
    cwd: str
    descriptors: list[tuple[int, int]]  # the number in the new process, and the present one
    new_session: bool


def install():
    """Ask a fork server for each process: pytest's own has threads and state that must not leak."""
    _START_ENV.update(os.environ)
    _intercept(_ask_server)


def _intercept(start):
    """`start` takes a Command and returns a process id, or None to have it started as usual."""
    expected = _read_at_import(os.environ)

    def fork_exec(*given):
        command = _parse(*given)
        forkable = command and _read_at_import(command.env) == expected
        return (forkable and start(command)) or _fork_exec(*given)

    subprocess._fork_exec = fork_exec
    subprocess._USE_POSIX_SPAWN = False


def _read_at_import(env):
    return {name: value for name, value in env.items() if name.startswith(READ_AT_IMPORT)}


def _parse(arguments, _program, _close, passed, cwd, env, *rest):
    """These are the arguments of CPython's `_posixsubprocess.fork_exec`."""
    stdin, _, _, stdout, _, stderr, _, exec_errors, _, new_session = rest[:10]
    program, *arguments = map(os.fsdecode, arguments)
    match arguments:
        case ["-m", module, *_] | ["-P", "-m", module, *_]:
            if program != sys.executable or not _is_ours(module):
                return None
        case _:
            return None
    standard = [(n, n if fd < 0 else fd) for n, fd in enumerate((stdin, stdout, stderr))]
    return Command(
        arguments,
        dict(os.environ if env is None else (os.fsdecode(each).split("=", 1) for each in env)),
        os.path.abspath(cwd or "."),
        standard + [(fd, fd) for fd in passed if fd != exec_errors],
        new_session,
    )


def _is_ours(module):
    return module.startswith("baton") or module.partition(".")[0] == "tests"


@functools.cache
def _server(with_torch):
    """The socket of a fork server, which ends when that closes."""
    near, far = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with far:
        code = f"from {__name__} import serve; serve({far.fileno()}, {with_torch})"
        process = subprocess.Popen(
            [sys.executable, "-c", code],
            stdin=subprocess.DEVNULL,
            pass_fds=[far.fileno()],
            env=_START_ENV | {"OMP_NUM_THREADS": "1"},
            cwd=Path(__file__).parents[2],
        )
    _kept.append(process)
    return near


def _ask_server(command):
    """The server forks twice, and the orphan passes to this process, its nearest subreaper."""
    prctl = ctypes.CDLL(None).prctl
    with _lock:
        # A router runs without torch, as it does in production.
        server = _server(command.arguments[:3] != ["-m", "baton_launcher", "router"])
        prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        try:
            descriptors = [present for _, present in command.descriptors]
            socket.send_fds(server, [json.dumps(command).encode()], descriptors)
            return int(server.recv(32))
        except BaseException:
            _server.cache_clear()  # or a late answer would be taken for the next one
            raise
        finally:
            prctl(PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)


def serve(descriptor, with_torch):
    """The fork server. It returns only when a forked process has run its command."""
    del sys.path[0]
    _import_libraries(with_torch)
    channel = socket.socket(fileno=descriptor)
    while True:
        message, received, _, _ = socket.recv_fds(channel, 1 << 20, 64)
        if not message:
            os._exit(0)
        answer, answering = os.pipe()
        if (middle := os.fork()) == 0:
            if pid := os.fork():
                os.write(answering, b"%d" % pid)
                os._exit(0)
            channel.detach()
            command = Command(*json.loads(message))
            numbers = [number for number, _ in command.descriptors]
            _intercept(functools.partial(_fork_in_place, list(sys.path)))
            return _run(command._replace(descriptors=list(zip(numbers, received, strict=True))))
        os.waitpid(middle, 0)
        channel.send(os.read(answer, 32))
        for each in (answer, answering, *received):
            os.close(each)


def _import_libraries(with_torch):
    gc.disable()
    if not with_torch:
        os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"
        sys.modules["torch"] = None  # transformers imports it if it finds it
    for name in WORKER_LIBRARIES * with_torch + LIBRARIES:
        importlib.import_module(name)
    if not with_torch:
        del sys.modules["torch"]
    gc.freeze()  # a collection would write to every object, and so copy its page
    gc.enable()


def _fork_in_place(path, command):
    """How a forked launcher starts its children, and a forked worker its other ranks."""
    if len(os.listdir("/proc/self/task")) > threading.active_count():
        return None  # the threads of OpenMP or UCX would be missing in the child
    sys.stdout.flush()
    if pid := os.fork():
        return pid
    status = 1
    try:
        _forget_parent()
        sys.path[:] = path
        _run(command)
        status = 0
    except SystemExit as stop:
        if isinstance(stop.code, int | None):
            status = stop.code or 0
        else:
            print(stop.code, file=sys.stderr)
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        # The stack above is the parent's, so the process ends here, in the interpreter's order.
        try:
            threading._shutdown()
            atexit._run_exitfuncs()
            sys.stdout.flush()
        except BaseException:
            traceback.print_exc()
        os._exit(status)


def _forget_parent():
    gc.freeze()  # its sockets would close descriptors that are by then someone else's
    atexit._clear()
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            default = signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
            _kept.append(signal.signal(number, default))
    logging.captureWarnings(False)
    logging.root.handlers.clear()
    for name in filter(_is_ours, list(logging.root.manager.loggerDict)):
        del logging.root.manager.loggerDict[name]


def _run(command):
    """Become what the interpreter would have been."""
    if command.new_session:
        os.setsid()
    _keep_only(command.descriptors)
    os.chdir(command.cwd)
    os.environ.clear()
    os.environ.update(command.env)
    if command.arguments[0] != "-P":
        sys.path.insert(0, command.cwd)
    _kept.extend(sys.modules.pop(name) for name in list(sys.modules) if _is_ours(name))

    sys.modules["numpy.random"].seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
        threads = int(command.env.get("OMP_NUM_THREADS", len(os.sched_getaffinity(0))))
        if threads != torch.get_num_threads():
            torch.set_num_threads(threads)
    # Two workers with their pools at one address would hide a mix-up of the two.
    _kept.append(mmap.mmap(-1, random.randrange(1 << 14, 1 << 16) * mmap.PAGESIZE, prot=0))

    module, *arguments = command.arguments[command.arguments.index("-m") + 1 :]
    sys.argv = [module, *arguments]
    runpy.run_module(module, run_name="__main__", alter_sys=True)


def _keep_only(descriptors):
    above = max(number for number, _ in descriptors) + 1
    moved = {number: fcntl.fcntl(fd, fcntl.F_DUPFD, above) for number, fd in descriptors}
    for number, fd in moved.items():
        os.dup2(fd, number)
    for fd in set(map(int, os.listdir("/proc/self/fd"))) - set(moved):
        with contextlib.suppress(OSError):  # the listing's own is closed already
            os.close(fd)
    _kept.extend((sys.stdin, sys.stdout, sys.stderr))
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    sys.stdout = open(1, "w", closefd=False)  # noqa: SIM115
    sys.stderr = open(2, "w", 1, errors="backslashreplace", closefd=False)  # noqa: SIM115
