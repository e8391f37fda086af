"""Images through workers of two ranks: a handoff every time, and chunks that cut each image."""

import base64
import http.server
import io
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from tests.support.images import IMAGE_TOKEN, ask, build_seeing_qwen, errors, noise, part, saved
from tests.support.servers import serve

EXIF_ORIENTATION = 0x0112


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return build_seeing_qwen(tmp_path_factory.mktemp("seeing"), num_hidden_layers=2)


@pytest.fixture(scope="module")
def server(folder):
    flags = ["--prefill", 1, "--local-prefill-tokens", 0, "--max-num-batched-tokens", 50]
    flags += ["--allowed-media-domains", "127.0.0.1", "--max-images", 3, "--kv-cache-tokens", 640]
    flags += ["--max-image-pixels", 100_000, "--tensor-parallel-size", 2, "--rank-shares", "1,3"]
    with serve(folder, *flags) as client:
        yield client
        client.assert_clean()


def assert_sees(folder, response, *images):
    assert errors(folder, response, list(images)).abs().max() < 1e-3


def cached(response):
    return response.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_text_and_several_images_match_through_a_handoff(folder, server):
    wide, tall, large = noise(50, 21), noise(5, 9, 1), noise(70, 130, 2)
    response = ask(server, "look", part(saved(wide)), part(saved(tall)), "and", part(saved(large)))
    assert response.headers["x-baton-prefill"]
    assert_sees(folder, response, wide, tall, large)


def test_every_kind_of_file_is_seen_as_a_viewer_shows_it(folder, server):
    photo, clear, grey = (
        noise(40, 24, 3),
        noise(24, 24, 4, channels=4),
        noise(24, 20, 5, channels=1),
    )
    exif = Image.Exif()
    exif[EXIF_ORIENTATION] = 6
    on_white = Image.new("RGB", clear.size, "white")
    on_white.paste(clear, mask=clear)
    jpeg = saved(photo, "JPEG", exif=exif)
    files = {
        jpeg: Image.open(io.BytesIO(jpeg)).transpose(Image.Transpose.ROTATE_270),
        saved(photo, "WEBP", lossless=True): photo,
        saved(clear): on_white,
        saved(grey): grey,
        saved(Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)): grey,
    }
    for data, shown in files.items():
        assert_sees(folder, ask(server, part(data)), shown.convert("RGB"))


def test_an_image_is_reused_and_another_of_the_same_size_is_not(folder, server):
    one, other = noise(40, 40, 6), noise(40, 40, 7)
    first = ask(server, part(saved(one)), "what is it?")
    history = [
        {"role": "user", "content": [part(saved(one)), "what is it?"]},
        {"role": "assistant", "content": "noise"},
    ]
    again = ask(server, "really?", history=history)
    different = ask(server, part(saved(other)), "what is it?")
    start = first.json()["prompt_token_ids"].index(IMAGE_TOKEN)
    assert cached(again) > start + 100
    assert cached(different) <= start
    assert_sees(folder, again, one)
    assert_sees(folder, different, other)


def test_preempted_streams_with_images_match(folder, server):
    images = [noise(24, 20 + 4 * seed, seed) for seed in range(5)]
    with ThreadPoolExecutor(len(images)) as pool:
        options = {"max_tokens": 100, "repetition_penalty": 1.1, "logit_bias": {IMAGE_TOKEN: -100}}
        responses = list(pool.map(lambda p: ask(server, part(saved(p)), **options), images))
    assert server.total("preemptions")
    for image, response in zip(images, responses, strict=True):
        assert_sees(folder, response, image)


def test_every_choice_of_a_request_sees_its_image_and_keeps_its_rules(folder, server):
    image, pattern = noise(30, 30, 9), "[0-9]{5}"
    fields = {"n": 5, "logit_bias": {22: 100}, "structured_outputs": {"regex": pattern}}
    choices = ask(server, part(saved(image)), **fields).json()["choices"]
    assert [choice["token_ids"][:5] for choice in choices] == [[22] * 5] * 5
    response = ask(server, part(saved(image)), n=5, max_tokens=70)
    assert len({tuple(choice["token_ids"]) for choice in response.json()["choices"]}) == 1
    assert_sees(folder, response, image)


def test_the_other_chat_routes_take_images_and_count_their_tokens(server):
    data = saved(noise(40, 24))
    tokens = ask(server, part(data)).json()["usage"]["prompt_tokens"]
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(data).decode()}
    block = {"messages": [{"role": "user", "content": [{"type": "image", "source": source}]}]}
    assert (
        server.http.post("/v1/messages/count_tokens", json=block).json()["input_tokens"] == tokens
    )
    item = {"type": "input_image", "image_url": part(data)["image_url"]["url"]}
    body = {"input": [{"role": "user", "content": [item]}], "max_output_tokens": 2}
    assert server.http.post("/v1/responses", json=body).json()["usage"]["input_tokens"] == tokens


def test_a_typed_image_token_stays_text(server):
    response = ask(server, "<|image_pad|>", part(saved(noise(16, 16))))
    assert response.json()["prompt_token_ids"].count(IMAGE_TOKEN) == 16


def test_urls_are_fetched_from_listed_hosts_only_and_never_through_a_redirect(folder, server):
    image, asked = noise(20, 20, 8), []

    class Host(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(302 if self.path == "/moved" else 200)
            self.send_header("location", "/elsewhere")
            self.end_headers()
            self.wfile.write(saved(image))

    with http.server.HTTPServer(("127.0.0.1", 0), Host) as host:
        threading.Thread(target=host.serve_forever, daemon=True).start()
        listed, unlisted = (
            f"http://{name}:{host.server_port}" for name in ("127.0.0.1", "localhost")
        )
        fetched, *refused = (
            ask(server, {"type": "image_url", "image_url": {"url": url}})
            for url in (f"{listed}/a.png", f"{listed}/moved", f"{unlisted}/b.png")
        )
        host.shutdown()
    assert_sees(folder, fetched, image)
    assert [response.status_code for response in refused] == [400, 400]
    assert asked == ["/a.png", "/moved"]


@pytest.mark.parametrize(
    ("files", "problem"),
    [
        ([b"plain text"], "not a PNG"),
        ([saved(noise(16, 16), "GIF")], "not a PNG"),
        ([saved(noise(40, 40))[:-900]], "damaged"),
        ([saved(Image.new("RGB", (400, 400)))], "--max-image-pixels"),
        ([saved(Image.new("RGB", (402, 2)))], "200 times"),
        ([saved(noise(16, 16))] * 4, "--max-images"),
    ],
    ids=["text", "gif", "cut short", "large", "thin", "many"],
)
def test_a_bad_image_gets_a_400_that_says_why(server, files, problem):
    response = ask(server, *map(part, files))
    assert response.status_code == 400
    assert problem in response.json()["error"]["message"]
