"""Has agent frameworks finish a tool loop against `samebit serve`, with a real model.

    python scripts/agents_check.py [MODEL]

The OpenAI Agents SDK and LangChain each ask a question that only a tool can answer, on every route
that they speak. They are installed into .peers/ on first use, and this file runs there too, with
`--frameworks`. Exits with 1 if any loop fails.
"""

import argparse
import asyncio
import os
import subprocess
import sys
from pathlib import Path

PEER = Path(__file__).resolve().parent.parent / ".peers" / "agents"
PACKAGES = (
    "openai-agents==0.28.0",
    "langchain==1.7.1",
    "langchain-openai==1.8.11",
    "langchain-anthropic==1.9.3",
)
# The Agents SDK would send traces to OpenAI, and LangChain may be set up to send them to LangSmith.
NO_TRACING = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "NO_PROXY": "127.0.0.1",
}
QUESTION = "What is the temperature in Cork?"


def loops(url, model, tool):
    """Each runs an agent, and returns its last words."""
    import agents
    import openai
    from langchain.agents import create_agent
    from langchain_anthropic import ChatAnthropic
    from langchain_openai import ChatOpenAI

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


def run_frameworks(url, model):
    asked = []

    def get_temperature(city: str) -> str:
        """Tell the current temperature in a city."""
        asked.append(city)
        return "17 degrees Celsius"

    failures = 0
    for name, loop in loops(url, model, get_temperature).items():
        asked.clear()
        answer = loop()
        passes = asked == ["Cork"] and "17" in answer
        failures += not passes
        print(f"{name:34}{'ok' if passes else 'FAILED':8}{asked} {answer!r}", flush=True)
    return 1 if failures else 0


def install_frameworks():
    python = PEER / "bin" / "python"
    if not (PEER / "installed").exists():
        print(f"Installing the frameworks into {PEER}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", PEER], check=True)
        subprocess.run([python, "-m", "pip", "--quiet", "install", *PACKAGES], check=True)
        (PEER / "installed").touch()
    return python


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", nargs="?", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--frameworks", metavar="URL", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.frameworks:
        return run_frameworks(args.frameworks, args.model)

    from lm_eval_check import serving

    python = install_frameworks()
    with serving(args.model) as url:
        command = [python, "-P", __file__, args.model, "--frameworks", url]
        return subprocess.run(command, env=os.environ | NO_TRACING).returncode


if __name__ == "__main__":
    sys.exit(main())
