"""The release's flags, routes, fields, metrics, chart values and messages are all still there."""

import msgspec
import pytest
import yaml

from baton.protocol.connection import speaks
from tests.compatibility import surface, wire
from tests.compatibility.surface import RECORDED, recorded
from tests.support.chart import CHART, render


def lost(name, lines):
    return sorted(recorded(name) - set(lines))


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with surface.fleet(tmp_path_factory.mktemp("model")) as client:
        yield client


def test_every_command_has_its_flags():
    assert lost("flags", surface.flags()) == []


def test_every_route_takes_and_gives_its_fields(client):
    assert lost("routes", surface.routes(client)) == []


def test_every_metric_has_its_name_type_and_labels(client):
    assert lost("metrics", surface.metrics(client)) == []


def test_a_worker_has_the_very_fingerprint_that_it_had(client):
    assert set(surface.fingerprint(client)) == recorded("fingerprint")


def test_the_chart_takes_every_value():
    assert lost("chart-values", surface.chart_values(CHART)) == []


def test_the_chart_renders_with_a_copy_of_the_releases_values():

    old = yaml.safe_load((RECORDED / "values.yaml").read_text())
    deployments = {name for kind, name in render(old) if kind == "Deployment"}
    assert deployments >= {"baton-router", "baton-prefill", "baton-decode"}


def test_every_field_of_every_message_has_its_name_type_and_default():
    assert speaks(1)
    assert lost("wire-fields", wire.fields()) == []


def as_the_release_reads(new, old):
    """It ignores a map's unknown keys, and what follows the fields of an array."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: as_the_release_reads(new[key], old[key]) for key in old.keys() & new.keys()}
    if isinstance(old, list) and isinstance(new, list):
        return list(map(as_the_release_reads, new, old))
    return new


@pytest.mark.parametrize("channel", wire.CHANNELS)
def test_the_releases_messages_decode_and_go_back_unchanged(channel):
    lines = (line.split() for line in recorded("wire-examples"))
    frames = [bytes.fromhex(frame) for name, frame in lines if name == channel]
    assert frames
    for frame in frames:
        message = msgspec.msgpack.decode(frame, type=wire.CHANNELS[channel])
        old, new = map(msgspec.msgpack.decode, (frame, msgspec.msgpack.encode(message)))
        assert as_the_release_reads(new, old) == old
