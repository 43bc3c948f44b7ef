"""The OpenAI Agents SDK and LangChain finish a tool loop against `samebit serve`, on every route.

Each asks a real model a question that only a tool can answer.
"""

import asyncio

import agents
import openai
from langchain.agents import create_agent
from langchain_anthropic import ChatAnthropic
from langchain_openai import ChatOpenAI

from tests.servers import Server

QUESTION = "What is the temperature in Cork?"


def loops(url, model, tool):
    """Each runs an agent, and returns its last words."""
    agents.set_tracing_disabled(True)

    async def with_agents_sdk(route, streams):
        async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="unused") as client:
            agent = agents.Agent(
                name="forecaster",
                model=route(model, client),
                model_settings=agents.ModelSettings(temperature=0, max_tokens=100),
                tools=[agents.function_tool(tool)],
            )
            if not streams:
                return (await agents.Runner.run(agent, QUESTION)).final_output
            result = agents.Runner.run_streamed(agent, QUESTION)
            async for _ in result.stream_events():
                pass
            return result.final_output

    def with_langchain(kind, **options):
        chat = kind(model=model, api_key="unused", temperature=0, max_tokens=100, **options)
        state = create_agent(chat, [tool]).invoke({"messages": [("user", QUESTION)]})
        return state["messages"][-1].text

    responses, chat = agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel
    v1 = f"{url}/v1"
    return {
        "Agents SDK, Responses": lambda: asyncio.run(with_agents_sdk(responses, False)),
        "Agents SDK, Responses, streamed": lambda: asyncio.run(with_agents_sdk(responses, True)),
        "Agents SDK, chat, streamed": lambda: asyncio.run(with_agents_sdk(chat, True)),
        "LangChain, chat": lambda: with_langchain(ChatOpenAI, base_url=v1),
        "LangChain, Responses, streamed": lambda: with_langchain(
            ChatOpenAI, base_url=v1, use_responses_api=True, streaming=True
        ),
        "LangChain, Messages, streamed": lambda: with_langchain(
            ChatAnthropic, base_url=url, streaming=True
        ),
    }


def check(model):
    asked = []

    def get_temperature(city: str) -> str:
        """Tell the current temperature in a city."""
        asked.append(city)
        return "17 degrees Celsius"

    with Server(model, "--dtype=float32", "--num-threads=2") as server:
        for name, loop in loops(server.url, model, get_temperature).items():
            asked.clear()
            answer = loop()
            yield name, f"{asked} {answer!r}", asked == ["Cork"] and "17" in answer
