"""Redis, a router and workers, which tests may break and then heal."""

import contextlib
import signal
import tempfile
import time

from tests.support.faulty import Faults, start_faulty
from tests.support.servers import route, start_redis, wait_until

WORKERS = (("prefill",), ("prefill",), ("decode",), ("decode", "--tensor-parallel-size", 2))
WORKER_TIMEOUT_S = 3


class Cluster(contextlib.ExitStack):
    def __init__(self, model, workers=WORKERS):
        """Each of `workers` is a role, and then flags."""
        super().__init__()
        self.model, self._workers = model, workers

    def start(self):
        # One set of switches for all the workers.
        self.faults = Faults(self.enter_context(tempfile.TemporaryDirectory()))
        self.redis = self.enter_context(start_redis())
        self.processes = [self._start_worker(index) for index in range(len(self._workers))]
        self.client = self.enter_context(self.router())
        self.heal()

    def router(self, *flags):
        """Another router for the same workers, as a context manager."""
        common = ["--redis", self.redis.url, "--worker-timeout", WORKER_TIMEOUT_S]
        return route(self.model, [], *common, *flags)

    def process_of(self, worker_id):
        (pid,) = [worker["pid"] for worker in self.client.workers() if worker["id"] == worker_id]
        (process,) = [process for process in self.processes if process.pid == pid]
        return process

    def ready(self, role):
        """The processes of the pool's workers that the router uses."""
        pids = {w["pid"] for w in self.client.workers(role) if w["state"] == "ready"}
        return [process for process in self.processes if process.pid in pids]

    def freeze(self, process):
        """For long enough that the router gives it up."""
        process.signal(signal.SIGSTOP)
        wait_until(lambda: process.pid not in [worker["pid"] for worker in self.client.workers()])
        time.sleep(0.5)
        process.signal(signal.SIGCONT)

    def restart_dead(self):
        """Start what has exited, on the port that it had. It does not wait for the workers."""
        if self.redis.popen.poll() is not None:
            self.redis = self.enter_context(start_redis(self.redis.port))
        for index, process in enumerate(self.processes):
            if (status := process.popen.poll()) is not None:
                self.processes[index] = self._start_worker(index, process.port)
                assert status in (0, -signal.SIGKILL), f"a worker crashed:\n{process.output}"

    def is_whole(self, client=None):
        ready = {w["pid"] for w in (client or self.client).workers() if w["state"] == "ready"}
        return ready == {process.pid for process in self.processes}

    def heal(self):
        for process in self.processes:
            process.signal(signal.SIGCONT)
        wait_until(lambda: self.restart_dead() or self.is_whole(), 180, self.client.workers)

    def _start_worker(self, index, port=None):
        role, *flags = *self._workers[index], "--redis", self.redis.url
        worker = start_faulty(role, self.model, *flags, folder=self.faults.folder, port=port)
        return self.enter_context(worker)


def metric(client, sample):
    """The value of one line of /metrics, such as `baton_resumes_total{cause="handoff"}`."""
    lines = client.http.get("/metrics").text.splitlines()
    (value,) = [line.rpartition(" ")[2] for line in lines if line.startswith(f"{sample} ")]
    return float(value)
