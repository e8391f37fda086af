"""Faults of workers and of their shared disk cache, under load that outgrows the pools."""

import contextlib
import random
import shutil
import signal

import pytest

from tests.chaos.cluster import Cluster, metric
from tests.chaos.traffic import SCALE, SEED, Traffic, undisturbed

pytestmark = pytest.mark.thorough

BETWEEN_FAULTS = 40  # requests
GIB = 2**30
DISK_GIB = 0.05


def test_no_request_fails_or_changes_while_tiers_churn_and_break(shallow_folder, tmp_path):
    chance, disk = random.Random(SEED), tmp_path / "disk"
    flags = "--kv-cache-tokens", 32 * 64, "--state-slots", 12, "--kv-offloading-size", 0.01
    flags += "--disk-cache-dir", disk, "--disk-cache-size", DISK_GIB
    workers = ("prefill", *flags), ("decode", *flags), ("decode", *flags)

    def kill():
        cluster.heal()
        chance.choice(cluster.processes).kill()

    def drain():
        cluster.heal()
        (process := chance.choice(cluster.processes)).signal(signal.SIGTERM)
        assert process.wait(90) == 0

    def damage():
        for path in disk.glob("*/*/*"):
            with contextlib.suppress(FileNotFoundError), path.open("r+b") as file:
                file.seek(chance.randrange(path.stat().st_size))
                file.truncate() if chance.random() < 0.5 else file.write(chance.randbytes(64))

    def delete():
        shutil.rmtree(disk, ignore_errors=True)

    def reset():
        cluster.heal()
        assert cluster.client.http.post("/reset_prefix_cache").status_code == 200

    def hang():
        with cluster.faults.on("hold_reads"):
            cluster.faults.wait_for("hold_reads")
            traffic.wait_for(traffic.count("completed") + BETWEEN_FAULTS)

    with Cluster(shallow_folder, workers) as cluster:
        cluster.start()
        client = cluster.client
        with Traffic(client, undisturbed(client), 8) as traffic:
            for fault in [hang, kill, damage, drain, delete, reset] * SCALE:
                traffic.wait_for(traffic.count("completed") + BETWEEN_FAULTS)
                fault()
                cluster.restart_dead()
            traffic.wait_for(traffic.count("completed") + BETWEEN_FAULTS)
        cluster.heal()
        client.assert_clean()
        for tier in "host", "disk":
            assert metric(client, f'baton_fleet_tier_loaded_tokens_total{{tier="{tier}"}}')
    assert sum(path.stat().st_size for path in disk.glob("*/*/*")) <= DISK_GIB * GIB
