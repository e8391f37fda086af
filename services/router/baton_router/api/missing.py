"""What to say of a path that has no route, where it is a known one or a known slip."""

from collections.abc import Collection

# What is missing and what to do, with the paths of OpenAI, Anthropic and vLLM that begin so.
_LACKING = {
    "it only generates text. Serve embedding, scoring and classifying models elsewhere": (
        "/v1/embeddings /v2/embed /pooling /classify /score /v1/score /rerank /v1/rerank "
        "/v2/rerank /generative_scoring /v1/moderations"
    ),
    "it takes text and images, and replies in text": "/v1/audio /v1/images /v1/videos /v1/realtime",
    "it runs no batch jobs. Send the requests themselves, many at once": (
        "/v1/batches /v1/messages/batches /v1/chat/completions/batch"
    ),
    "it stores no files. Put a text or an image in the message": (
        "/v1/files /v1/uploads /v1/vector_stores /v1/containers"
    ),
    "use /v1/responses, with `previous_response_id` or the whole chat": (
        "/v1/conversations /v1/assistants /v1/threads"
    ),
    "it does not compact chats. Have the client ask the model for a summary": (
        "/v1/responses/compact"
    ),
    "use /tokenize and /detokenize": (
        "/tokenizer_info /v1/responses/input_tokens /v1/chat/completions/render "
        "/v1/completions/render /v1/messages/render /v1/responses/render"
    ),
    "use /v1/completions or /v1/chat/completions": (
        "/v1/complete /generate /inference/v1/generate /invocations /cohere/v2/chat"
    ),
    "a worker keeps its weights until it exits. Start new workers, and drain the old ones": (
        "/sleep /wake_up /is_sleeping /pause /resume /is_paused /update_weights /collective_rpc "
        "/v1/fine_tuning"
    ),
    "use /reset_prefix_cache, or send a new `cache_salt`": "/reset_mm_cache /reset_encoder_cache",
    "use /health or /ready": "/ping /readyz /healthz",
    "see /v1/models, /metrics and /admin/workers": "/version /server_info /load",
    "it has no profiler that a request can start": "/start_profile /stop_profile",
    "see /openapi.json": "/docs /redoc",
}


def why_missing(path: str, routes: Collection[str]) -> str:
    for advice, known in _LACKING.items():
        for start in known.split():
            if f"{path}/".startswith(f"{start}/"):
                return f"Baton does not have {start}: {advice}."
    if (meant := f"/v1{path}") in routes:
        return f"There is no such route. For {meant}, end the client's base URL in /v1."
    if (meant := path.removeprefix("/v1")) in routes:
        return f"There is no such route. For {meant}, take /v1 off the client's base URL."
    return "There is no such route. /openapi.json lists those that Baton has."
