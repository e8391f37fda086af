"""Gets more of schemathesis' requests past the first checks, and keeps their replies short."""

import schemathesis

SHALLOW_REFUSALS = ("model", "logit_bias", "stop_token_ids", "min_tokens", "n", "top_logprobs")
LENGTH_FIELDS = {
    "/v1/completions": "max_tokens",
    "/v1/chat/completions": "max_completion_tokens",
    "/v1/responses": "max_output_tokens",
    "/v1/messages": "max_tokens",
}


@schemathesis.hook
def before_call(context, case, kwargs):
    # Every fourth request stays as it was drawn.
    if isinstance(case.body, dict) and len(str(case.body)) % 4:
        case.body = {key: v for key, v in case.body.items() if key not in SHALLOW_REFUSALS}
        if case.path in LENGTH_FIELDS:
            case.body[LENGTH_FIELDS[case.path]] = 3
