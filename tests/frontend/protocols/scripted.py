"""A tiny Llama wired to say fixed texts: each token decides the next one, and nothing else does."""

import json
import shutil
from itertools import pairwise
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file
from tokenizers import AddedToken, Tokenizer

from tests.checkpoints import VOCAB_SIZE
from tests.frontend.chat.templates import FAMILIES

ROOM = VOCAB_SIZE + 64  # give this as the model's vocab_size

# The prompt opens a thought. The model drafts a call for Brest, and then calls for Cork.
DRAFT = 'Perhaps <tool_call>{"name": "weather", "arguments": {"city": "Brest"}}</tool_call>.'
CALL = ['\n{"name": "weather", ', '"arguments": {"city": "Co', 'rk"}}\n']
SCRIPTS = [
    ["<think>", DRAFT, "</think>", "Wait.\n", "<tool_call>", *CALL, "</tool_call>", "</s>"],
    ["</think>", '{"city": "Cork"}', "</s>"],
    ["<|result|>", "It rains", " in Cork.", "</s>"],
    ["<|bad|>", "<tool_call>"],
    ["<|plain|>", "No need", " to think.", "</s>"],
]
OPENING = (
    "{% if cue %}{{ cue }}{% elif messages[-1].role == 'tool' %}<|result|>"
    "{% elif enable_thinking is false %}<|plain|>{% else %}<think>{% endif %}"
)
TEMPLATE = "{{ note }}{{ documents[0].text if documents }}"
TEMPLATE += FAMILIES["hermes"]._replace(opening=OPENING).template
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Cork", "Brest"]}},
    "required": ["city"],
}
WEATHER = {"name": "weather", "description": "Today's", "parameters": SCHEMA}
CHAT_TOOLS = [{"type": "function", "function": WEATHER}]
RESPONSES_TOOLS = [{"type": "function", **WEATHER}]
MESSAGES_TOOLS = [{"name": "weather", "description": "Today's", "input_schema": SCHEMA}]
QUESTION = {"role": "user", "content": "Rain?"}
CORK = '{"city": "Cork"}'


def calling(name, arguments):
    """The end of a script that calls a tool."""
    call = json.dumps({"name": name, "arguments": arguments})
    return [f"<tool_call>\n{call}\n", "</tool_call>", "</s>"]


def save_scripted(model, folder, scripts, template, special_tokens=()):
    """A script is a row of texts, each of which becomes a token. The first is its cue."""
    folder = Path(shutil.copytree(model, folder))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(list(special_tokens))
    texts = [text for script in scripts for text in script]
    new = [text for text in dict.fromkeys(texts) if tokenizer.token_to_id(text) is None]
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in new])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(template)

    weights = load_file(folder / "model.safetensors")
    for name in weights:
        weights[name] = np.full_like(weights[name], name == "model.norm.weight")
    steps = [pair for script in scripts for pair in pairwise(map(tokenizer.token_to_id, script))]
    slots = {token: slot for slot, token in enumerate(dict.fromkeys(token for token, _ in steps))}
    # Where scripts part, the earlier one wins unless a constraint forbids it.
    for place, (token, following) in reversed(list(enumerate(steps))):
        rank = len({other for start, other in steps[:place] if start == token} - {following})
        weights["model.embed_tokens.weight"][token, slots[token]] = 1
        weights["lm_head.weight"][following, slots[token]] = 20 - 5 * rank
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return str(folder)
