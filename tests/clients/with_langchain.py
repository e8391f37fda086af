"""python with_langchain.py URL MODEL"""

import sys
from typing import Literal

from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from pydantic import BaseModel


@tool
def weather(city: Literal["Oslo", "Lima"]) -> str:
    """The weather in a city."""
    return f"It is foggy in {city}."


class Capital(BaseModel):
    city: Literal["Paris", "Rome"]
    is_large: bool


url, name = sys.argv[1:]
for responses_api in False, True:
    model = ChatOpenAI(
        base_url=f"{url}/v1",
        api_key="any",
        model=name,
        temperature=0,
        max_tokens=40,
        use_responses_api=responses_api,
    )
    question = "What is the capital of France?"
    reply = model.invoke(question)
    assert "Paris" in reply.text and reply.usage_metadata["output_tokens"] > 0
    assert "".join(chunk.text for chunk in model.stream(question)) == reply.text
    assert model.with_structured_output(Capital).invoke(question).city == "Paris"

    messages = [HumanMessage("What is the weather in Oslo?")]
    messages.append(model.bind_tools([weather], tool_choice="weather").invoke(messages))
    (call,) = messages[-1].tool_calls
    assert call["args"] == {"city": "Oslo"}
    messages.append(weather.invoke(call))
    assert model.bind_tools([weather], tool_choice="none").invoke(messages).text
