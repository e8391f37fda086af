import asyncio
import threading
from types import SimpleNamespace

from baton.protocol.images import Image
from baton.protocol.messages import Cancel, Generate, Job, Sampling
from baton.worker.intake import Intake


def generate(request, images=(), grammar=None):
    sampling = Sampling(max_tokens=1, grammar=grammar)
    fields = {"tokens": b"", "prompt_len": 0, "sampling": sampling, "images": images}
    return Generate(Job(request=request, attempt=0, **fields))


def test_a_slow_image_holds_up_only_its_own_request_and_other_images():
    encoded, obeyed = threading.Event(), []
    runner = SimpleNamespace(
        images=SimpleNamespace(prepare=lambda _: encoded.wait(10) and "broken"),
        grammars=SimpleNamespace(compile=lambda _: None),
    )
    image = (Image(0, 1, 1, b"", b""),)
    slow = [generate("a", image), Cancel("a", 0), generate("b", image)]
    quick = [generate("c"), Cancel("c", 0), generate("d", grammar="start: 'x'")]

    def obey(command, objection):
        obeyed.append((command, objection))
        if command is quick[-1]:
            encoded.set()

    async def send():
        async with asyncio.TaskGroup() as tasks:
            intake = Intake(runner, tasks, obey)
            for command in slow + quick:
                intake.take(command)

    asyncio.run(send())
    assert [command for command, _ in obeyed] == quick + slow
    assert [objection for _, objection in obeyed[3:]] == ["broken", None, "broken"]
