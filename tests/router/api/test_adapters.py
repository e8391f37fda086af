"""LoRA adapters as clients see them: names beside the model's own."""

import pytest

from baton.protocol.adapters import Adapter
from tests.router.api.scripted_api import scripted_api
from tests.router.api.test_tenants import BODIES

SQL, CHAT = Adapter("sql", "/sql", "11"), Adapter("chat", "/chat", "22")
KEYS = "version: 1\ntenants: [{name: t, keys: [t], models: [sql]}]"


@pytest.mark.parametrize("route", BODIES)
def test_every_route_takes_an_adapter_by_its_name(api, route):
    api.backend.named_adapters = {"sql": SQL}
    for name, adapter in ("sql", SQL), ("m", None):
        answer = api.http.post(route, json=BODIES[route] | {"model": name}).json()
        assert (answer["model"], api.backend.generation.adapter) == (name, adapter)
    assert api.http.post(route, json=BODIES[route] | {"model": "chat"}).status_code == 404


def test_a_tenant_may_have_one_adapter_alone_and_may_load_none(folder, tmp_path):
    (keys := tmp_path / "keys.yaml").write_text(KEYS)
    with scripted_api(folder, keys_file=str(keys), admin_key="admin") as api:
        api.backend.named_adapters = {"sql": SQL, "chat": CHAT}
        api.http.headers["x-api-key"] = "t"
        cards = api.http.get("/v1/models").json()["data"]
        assert [(card["id"], card["parent"]) for card in cards] == [("sql", "m")]
        bodies = ({"prompt": "Hi", "model": name} for name in ("sql", "chat", "m"))
        answers = [api.http.post("/v1/completions", json=body) for body in bodies]
        assert [answer.status_code for answer in answers] == [200, 403, 403]
        for route in "/v1/load_lora_adapter", "/v1/unload_lora_adapter":
            assert "admin key is missing" in api.http.post(route, json={}).text
