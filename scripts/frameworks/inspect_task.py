"""Evaluates one sample with Inspect, and prints the run's status, the stop reason and the answer.

python inspect_task.py PROVIDER URL QUESTION
"""

import sys
from pathlib import Path

import inspect_ai
from inspect_ai.dataset import Sample
from inspect_ai.model import GenerateConfig, get_model
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import memory, text_editor, tool


@tool
def read_note():
    async def execute():
        """Returns the text of the note."""
        return Path("note.txt").read_text()

    return execute


if __name__ == "__main__":
    provider, url, question = sys.argv[1:]
    options = {"responses_api": True} if provider == "openai" else {}
    config = GenerateConfig(max_retries=0)
    model = get_model(f"{provider}/tiny", base_url=url, api_key="unused", config=config, **options)
    # Inspect may send its own two tools by the types that Anthropic defines for them.
    solver = [use_tools(read_note(), memory(), text_editor()), generate()]
    (log,) = inspect_ai.eval(
        inspect_ai.Task([Sample(question)], solver=solver), model, display="none"
    )
    output = log.samples[0].output
    print(log.status, log.error.message if log.error else output.stop_reason, output.completion)
