"""The API's settings. Each field is also a command-line flag, with its description as the help."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field


class ApiOptions(Struct, frozen=True, kw_only=True):
    """What clients see of the model, who may call, and how much one request may ask for."""

    served_model_name: Annotated[
        tuple[str, ...],
        Meta(description="Names that requests may call the model by. Default: MODEL."),
    ] = ()
    api_key: Annotated[
        tuple[str, ...], Meta(description="Keys that clients must show. Default: none is needed.")
    ] = ()
    keys_file: Annotated[
        str | None,
        Meta(description="A YAML file of tenants with their keys and limits. Changes apply live."),
    ] = None
    admin_key: Annotated[
        str | None,
        Meta(description="The key for /admin. Default: only this machine may call those routes."),
    ] = None
    allowed_origins: Annotated[
        tuple[str, ...], Meta(description="Web origins whose pages may call the API, or `*`.")
    ] = ()
    otlp_traces_endpoint: Annotated[
        str | None, Meta(description="An OpenTelemetry collector's URL, for requests' spans.")
    ] = None
    chat_template: Annotated[
        str | None,
        Meta(description="A Jinja file, its text, or a built-in name. Default: the model's."),
    ] = None
    default_chat_template_kwargs: Annotated[
        dict[str, Any], Meta(description="Template variables, unless a request sets them.")
    ] = field(default_factory=dict)
    generation_config: Annotated[
        str,
        Meta(
            description="Where sampling defaults come from: `auto` is the model, `vllm` is "
            "nowhere, or a folder with a generation_config.json."
        ),
    ] = "auto"
    override_generation_config: Annotated[
        dict[str, Any],
        Meta(description="Changes to those defaults. `max_new_tokens` limits every reply."),
    ] = field(default_factory=dict)
    tool_call_parser: Annotated[
        Literal[
            "auto",
            "qwen3_xml",
            "qwen3_coder",
            "hermes",
            "llama3_json",
            "kimi_k2",
            "deepseek_v32",
            "deepseek_v4",
            "glm47",
        ],
        Meta(description="How the model writes tool calls. `auto` reads it off the template."),
    ] = "auto"
    reasoning_parser: Annotated[
        Literal["auto", "qwen3", "deepseek_r1", "none"],
        Meta(description="How the model marks its reasoning. `auto` reads it off the template."),
    ] = "auto"
    enable_auto_tool_choice: Annotated[
        bool, Meta(description="Let the model choose whether to call a tool.")
    ] = True
    strict_requests: Annotated[
        bool, Meta(description="Answer 400 to a field that Baton would otherwise ignore and name.")
    ] = False
    max_body_bytes: Annotated[int, Meta(ge=1, description="Largest request body.")] = 32 * 2**20
    max_body_values: Annotated[
        int,
        Meta(
            ge=1,
            description="Most JSON values in a body. A string, key, array or object counts as 8.",
        ),
    ] = 2_500_000
    max_reply_bytes: Annotated[
        int, Meta(ge=1, description="Largest reply that is not streamed.")
    ] = 2**28
    max_held_bytes: Annotated[
        int,
        Meta(ge=1, description="Answer 429 while large requests and replies take this much room."),
    ] = 2**30
    max_preparing_requests: Annotated[
        int,
        Meta(ge=1, description="Answer 429 while this many wait for one kind of preparation."),
    ] = 1024
    max_messages: Annotated[int, Meta(ge=1, description="Most messages in a chat.")] = 10_000
    max_tools: Annotated[int, Meta(ge=1, description="Most tools in a request.")] = 1024
    max_images: Annotated[int, Meta(ge=0, description="Most images in a request.")] = 64
    max_image_pixels: Annotated[
        int, Meta(ge=1, description="Largest image, before it is scaled to the model's limit.")
    ] = 2**26
    allowed_media_domains: Annotated[
        tuple[str, ...],
        Meta(description="Hosts that image URLs may name. Default: only data URLs are taken."),
    ] = ()
    max_choices: Annotated[
        int, Meta(ge=1, description="Most replies to one request: `n` times its prompts.")
    ] = 1024
    max_logprobs: Annotated[
        int, Meta(ge=0, description="Most alternatives reported beside a token.")
    ] = 20
    max_echo_tokens: Annotated[
        int,
        Meta(
            ge=1,
            description="Most prompt tokens and logprobs that a reply's choices repeat.",
        ),
    ] = 2**21
    max_stop_strings: Annotated[int, Meta(ge=0, description="Most stop strings in a request.")] = 64
    max_stop_chars: Annotated[int, Meta(ge=1, description="Longest stop string.")] = 1024
    max_schema_bytes: Annotated[
        int, Meta(ge=1, description="Largest JSON schema, of a reply or of one tool.")
    ] = 2**18
    max_schema_depth: Annotated[
        int, Meta(ge=1, le=200, description="Deepest nesting of objects and arrays in a schema.")
    ] = 64
    client_timeout: Annotated[
        float, Meta(gt=0, description="Seconds that a client may stall in sending or reading.")
    ] = 60.0
