"""Redis, a router, two prefill and two decode workers, which tests may break and then heal."""

import contextlib
import signal

from tests.support.servers import route, start_redis, start_worker, wait_until

ROLES = ("prefill", "prefill", "decode", "decode")
DEGREES = (1, 1, 1, 2)
WORKER_TIMEOUT_S = 3


class Cluster(contextlib.ExitStack):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def start(self):
        self.redis = self.enter_context(start_redis())
        self.processes = [self._start_worker(index) for index in range(len(ROLES))]
        # Under chaos an innocent request can meet more faults than the default allows for.
        self.client = self.enter_context(self.router("--max-retries", 6))
        self.heal()

    def router(self, *flags):
        """Another router for the same workers, as a context manager."""
        common = ["--redis", self.redis.url, "--worker-timeout", WORKER_TIMEOUT_S]
        return route(self.model, [], *common, *flags)

    def process_of(self, worker_id):
        (pid,) = [worker["pid"] for worker in self.client.workers() if worker["id"] == worker_id]
        (process,) = [process for process in self.processes if process.pid == pid]
        return process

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
        flags = ["--redis", self.redis.url, "--tensor-parallel-size", DEGREES[index]]
        return self.enter_context(start_worker(ROLES[index], self.model, *flags, port=port))


def metric(client, sample):
    """The value of one line of /metrics, such as `baton_resumes_total{cause="handoff"}`."""
    lines = client.http.get("/metrics").text.splitlines()
    (value,) = [line.rpartition(" ")[2] for line in lines if line.startswith(f"{sample} ")]
    return float(value)
