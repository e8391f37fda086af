"""python with_agents.py MODE QUESTION"""

import asyncio
import sys
from pathlib import Path

from agents import Agent, ModelSettings, Runner, function_tool, set_default_openai_api


@function_tool
def read(path: str, limit: int | None) -> str:
    """Read a file."""
    return Path(path).read_text()[:limit]


async def main(mode, question):
    if mode == "chat":
        set_default_openai_api("chat_completions")
    is_stored = mode == "stored"
    settings = ModelSettings(store=True) if is_stored else ModelSettings()
    agent = Agent("Reader", instructions="Be brief.", tools=[read], model_settings=settings)
    if mode == "streamed":
        result = Runner.run_streamed(agent, question, max_turns=20)
        async for _ in result.stream_events():
            pass
    else:
        result = await Runner.run(
            agent, question, max_turns=20, auto_previous_response_id=is_stored
        )
    print(result.final_output)


asyncio.run(main(*sys.argv[1:]))
