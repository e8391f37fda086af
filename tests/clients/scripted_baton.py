"""The `baton` command, whose router has the model follow the script in SCRIPT_FOLDER.

The script is forced through a grammar, so the worker computes and caches every token as it would
a real model's. The model reasons and calls a tool until its prompt shows every secret, and then
repeats them. Before its last call it forgets to close its reasoning.
Each prompt is noted in `steps.jsonl`.
"""

import dataclasses
import json
import os
from pathlib import Path

from llguidance import LLMatcher, LLTokenizer
from msgspec.structs import replace

from baton.protocol.tokens import unpack
from baton_router.dispatch import Dispatcher
from baton_router.text.tokenizer import Tokenizer


def _install(folder, model):
    tokenizer, start = Tokenizer(model), Dispatcher.start
    vocabulary = LLTokenizer((model / "tokenizer.json").read_text())

    async def scripted(self, generation, record):
        script = json.loads((folder / "script.json").read_text())
        prompt = tokenizer.decode(unpack(generation.prompt).tolist())
        known = [secret for secret in script["calls"] if secret in prompt]
        calls = [call for secret, call in script["calls"].items() if secret not in known]
        in_loop = f'"name": "{script["tool"]}"' in prompt  # agents also ask for titles and such
        text = "A title" if not in_loop else calls[0] if calls else " ".join(known)
        if prompt.endswith("<think>\n"):
            closer = "" if in_loop and len(calls) == 1 else "</think>\n\n"
            text = f"So far I know {len(known)} of them.\n{closer}{text}"
        tokens, own = tokenizer.encode(text), generation.sampling.grammar
        is_allowed = not own or LLMatcher(vocabulary, own).validate_tokens(tokens) == len(tokens)
        grammar = "start: " + " ".join(f"<[{token}]>" for token in tokens)
        sampling = replace(generation.sampling, grammar=grammar)
        reply = await start(self, dataclasses.replace(generation, sampling=sampling), record=record)
        step = {"in_loop": in_loop, "is_allowed": is_allowed, "prompt": prompt, "said": text}
        step |= {"tokens": len(unpack(generation.prompt)), "cached": reply.cached_tokens}
        step["system_tokens"] = len(tokenizer.encode(prompt.partition("<|im_end|>")[0]))
        with (folder / "steps.jsonl").open("a") as steps:
            print(json.dumps(step), file=steps)
        return reply

    Dispatcher.start = scripted


if __name__ == "__main__":
    from baton_launcher.cli import main

    _install(Path(os.environ["SCRIPT_FOLDER"]), Path(os.environ["MODEL_FOLDER"]))
    main()
