"""A background response outlives its router, as OpenAI's SDK sees it."""

import signal
from itertools import islice

import pytest

from tests.chaos.cluster import metric
from tests.chaos.streams import NUMBERS
from tests.router.api.scripted_api import openai_client

TAKEN_UP = 'baton_resumes_total{cause="lost_router"}'
FORMAT = {"format": {"type": "json_schema", "name": "numbers", "schema": NUMBERS}}
KINDS = [
    {"extra_body": {"seed": 5, "ignore_eos": True, "repetition_penalty": 1.2}},
    {"extra_body": {"seed": 6}, "text": FORMAT, "reasoning": {"effort": "none"}},
]


def streams_of(client, background=True):
    create = openai_client(client.url).responses.create
    shared = {"input": "Count.", "temperature": 0.9, "max_output_tokens": 300, "stream": True}
    return [create(background=background, **shared, **kind) for kind in KINDS]


def said(events):
    """The events of the items, and how the response ended."""
    usage = events[-1].response.usage
    told = [(e.type, getattr(e, "delta", None)) for e in events if not hasattr(e, "response")]
    return told, events[-1].type, usage.input_tokens, usage.output_tokens


@pytest.fixture(scope="module")
def undisturbed(shared_cluster):
    shared_cluster.heal()
    return [said(list(each)) for each in streams_of(shared_cluster.client, background=False)]


@pytest.mark.thorough
@pytest.mark.parametrize(
    "fault", [signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM], ids=lambda fault: fault.name
)
def test_no_event_is_lost_or_repeated_when_the_first_router_is_lost(cluster, undisturbed, fault):
    survivor = openai_client(cluster.client.url).responses
    before = metric(cluster.client, TAKEN_UP)
    with cluster.router() as first:
        streams = streams_of(first)
        seen = [list(islice(stream, 12)) for stream in streams]
        for stream in streams:
            stream.close()
        first.process.signal(fault)
        for events in seen:
            id, after = events[0].response.id, events[-1].sequence_number
            rest = survivor.retrieve(id, stream=True, starting_after=after)
            events += islice(rest, 100)
            if fault == signal.SIGSTOP and events is seen[0]:
                first.process.signal(signal.SIGCONT)  # it wakes with tokens that it may not add
            events += rest
            assert [event.sequence_number for event in events] == list(range(len(events)))
            assert list(survivor.retrieve(id, stream=True)) == events
            assert survivor.retrieve(id) == events[-1].response
        if fault == signal.SIGTERM:
            assert first.process.wait() == 0
    assert [said(events) for events in seen] == undisturbed
    assert metric(cluster.client, TAKEN_UP) - before == len(KINDS)
