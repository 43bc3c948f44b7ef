"""The model that release 0.1.0 ran to write the files of this folder. Never write them anew."""

import json
from pathlib import Path

from tests.released.checkpoints import VOCAB, save

TEMPLATE = (
    "{% if not undated %}{{ strftime_now('%Y-%m-%d') }}{% endif %}"
    "{% for tool in tools or [] %}[{{ tool.function.name }}]"
    "{% endfor %}{% if reasoning_effort is defined %}{{ reasoning_effort }}{% endif %}"
    "{% for m in messages if m.role != 'function' %}{{ m.role }}:{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function.arguments.city }}{% endfor %}</s>{% endfor %}"
)
# The declared class drops the file's Digits step. The fingerprint's probe meets only one of these.
MERGES = {"same_fingerprint": ["Ċ Ċ"], "other_fingerprint": ["Ċ Ċ", "1 2"]}


def save_checkpoint(folder, kind):
    special = ["<s>", "<pad>", "</s>"]
    tokens = [
        *special,
        "Ġ",
        "Ċ",
        "ĊĊ",
        "12",
        *(c for c in map(chr, range(33, 126)) if c not in "^`|$"),
    ]
    assert len(tokens) == VOCAB
    flags = dict(single_word=False, lstrip=False, rstrip=False, normalized=False, special=True)
    byte_level = dict(type="ByteLevel", add_prefix_space=False, trim_offsets=True, use_regex=True)
    steps = [dict(type="Digits", individual_digits=True), byte_level]
    tokenizer = dict(
        version="1.0",
        added_tokens=[dict(flags, id=i, content=token) for i, token in enumerate(special)],
        pre_tokenizer=dict(type="Sequence", pretokenizers=steps),
        decoder=byte_level,
        model=dict(type="BPE", vocab={t: i for i, t in enumerate(tokens)}, merges=MERGES[kind]),
    )
    settings = dict(bos_token="<s>", eos_token="</s>", unk_token="<pad>", chat_template=TEMPLATE)
    folder = Path(save(folder, "llama"))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    settings["tokenizer_class"] = "GPT2Tokenizer"
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder
