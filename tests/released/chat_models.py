"""The models and the adapter that wrote the stored results. Never write those results anew."""

import json
from pathlib import Path

from tests.released.checkpoints import HIDDEN, VOCAB, save
from tests.released.files import all_floats, write_json, write_safetensors

FIRST_TEMPLATE = (
    "{% if not undated %}{{ strftime_now('%Y-%m-%d') }}{% endif %}"
    "{% for tool in tools or [] %}[{{ tool.function.name }}]"
    "{% endfor %}{% if reasoning_effort is defined %}{{ reasoning_effort }}{% endif %}"
    "{% for m in messages if m.role != 'function' %}{{ m.role }}:{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function.arguments.city }}{% endfor %}</s>{% endfor %}"
)
TEMPLATE = (
    "{% if tools %}<s>system\n{% for tool in tools %}{{ tool.function | tojson }}\n{% endfor %}"
    "Use <tool_call></s>{% endif %}{% for m in messages %}<s>{{ m.role }}\n{{ m.content or '' }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "</s>{% endfor %}{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
# The declared class drops the file's Digits step. The fingerprint's probe meets only one of these.
# Without merges, that step makes no difference.
MERGES = {"same_fingerprint": ["Ċ Ċ"], "other_fingerprint": ["Ċ Ċ", "1 2"], "ordinary": []}


def save_checkpoint(folder, kind, template=FIRST_TEMPLATE):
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
    settings = dict(bos_token="<s>", eos_token="</s>", unk_token="<pad>", chat_template=template)
    folder = Path(save(folder, "llama"))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    settings["tokenizer_class"] = "GPT2Tokenizer"
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def save_adapter(folder):
    config = dict(peft_type="LORA", r=2, lora_alpha=6, target_modules=["q_proj", "o_proj"])
    write_json(folder / "adapter_config.json", config)
    shapes = {
        f"base_model.model.model.layers.{layer}.self_attn.{module}.lora_{half}.weight": shape
        for layer in range(2)
        for module in config["target_modules"]
        for half, shape in dict(A=(2, HIDDEN), B=(HIDDEN, 2)).items()
    }
    write_safetensors(folder / "adapter_model.safetensors", all_floats(shapes))
    return folder
