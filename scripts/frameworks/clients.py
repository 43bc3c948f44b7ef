"""Claude Code, Codex and Inspect each finish a turn with a tool, and understand a full context.

The model is scripted: it calls the client's tool for reading a file, and says ANSWER only if the
file's text came back. A client gets an empty home, a dummy key and none of our variables.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from tests.checkpoints import save_tiny
from tests.environments import NO_TELEMETRY, PEERS
from tests.frontend.chat.templates import FAMILIES
from tests.frontend.protocols.scripted import ROOM, calling, save_scripted
from tests.servers import Server

NPM = PEERS / "clients/npm"
PACKAGES = "@anthropic-ai/claude-code@2.1.328", "@openai/codex@0.169.0"
QUESTION, NOTE, ANSWER = "What does note.txt say?", "sleet at noon", "Take a coat."
CALLS = {
    "Read": {"file_path": "note.txt"},
    "exec_command": {"cmd": "cat note.txt"},
    "read_note": {},
}
OPENING = (
    "{% set results = messages | selectattr('role', 'eq', 'tool') | list %}"
    f"{{% if results %}}{{{{ '<|read|>' if '{NOTE}' in results[-1].content else '<|lost|>' }}}}"
    f"{{% else %}}{{% for tool in tools or [] if tool.function.name in {list(CALLS)} %}}"
    "<|{{ tool.function.name }}|>{% else %}<|lost|>{% endfor %}{% endif %}"
)
CODEX_SETTINGS = (
    "analytics.enabled=false",
    "check_for_update_on_startup=false",
    "features.plugins=false",
    "feedback.enabled=false",
    'otel.metrics_exporter="none"',
    'web_search="disabled"',
    'model_provider="samebit"',
    'model_providers.samebit.name="Samebit"',
)


def prepare(folder):
    """Installs the clients that npm has, and returns the path of a new scripted model."""
    install = ["npm", "install", "--prefix", NPM, "--ignore-scripts", "--no-audit", "--no-fund"]
    subprocess.run([*install, "--save-exact", "--loglevel=error", *PACKAGES], check=True)
    scripts = [["<|read|>", ANSWER, "</s>"], ["<|lost|>", "I have no idea.", "</s>"]]
    for name, arguments in CALLS.items():
        scripts += [[f"<|{name}|>", f"<think>Use {name}.</think>\n", *calling(name, arguments)]]
    heads = dict(num_hidden_layers=1, num_attention_heads=1, num_key_value_heads=1, head_dim=16)
    tiny = save_tiny(folder / "tiny", vocab_size=ROOM, max_position_embeddings=2**17, **heads)
    # Off its script, a model that samples would say ANSWER sooner or later.
    Path(tiny, "generation_config.json").write_text('{"temperature": 0, "max_new_tokens": 64}')
    template = FAMILIES["hermes"]._replace(opening=OPENING).template
    return save_scripted(tiny, folder / "scripted", scripts, template)


def claude_code(url):
    (program,) = NPM.glob("node_modules/@anthropic-ai/claude-code-*/claude")
    switches = (
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC",
        "CLAUDE_CODE_DISABLE_OFFICIAL_MARKETPLACE_AUTOINSTALL",
        "DISABLE_AUTOUPDATER",
        "DISABLE_ERROR_REPORTING",
        "DISABLE_TELEMETRY",
    )
    variables = dict.fromkeys(switches, "1") | {"ANTHROPIC_BASE_URL": url}
    return run(program, "--model=tiny", "--print", QUESTION, **variables)


def codex(url):
    (program,) = NPM.glob("node_modules/@openai/codex-*/vendor/*/bin/codex")
    settings = *CODEX_SETTINGS, f'model_providers.samebit.base_url="{url}/v1"'
    flags = "--model=tiny", "--skip-git-repo-check", *(f"--config={each}" for each in settings)
    return run(program, "exec", *flags, QUESTION)


def inspect(url, provider):
    """Inspect has no telemetry unless it is given a hook."""
    url += "/v1" * (provider != "anthropic")
    task = Path(__file__).with_name("inspect_task.py")
    return run(sys.executable, "-I", task, provider, url, QUESTION)


def run(*command, **variables):
    """Returns all that the program printed."""
    with tempfile.TemporaryDirectory() as home:
        Path(home, "note.txt").write_text(NOTE)
        variables |= {"HOME": home, "PATH": "/usr/bin:/bin", "ANTHROPIC_API_KEY": "unused"}
        pipes = dict(stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        options = dict(cwd=home, env=variables | NO_TELEMETRY, text=True, timeout=300)
        return subprocess.run(command, **pipes, **options).stdout


def check(model):
    clients = [  # each with what it prints once it knows that the context is full
        ("Claude Code", claude_code, (), "Prompt is too long"),
        ("Codex", codex, (), "ran out of room in the model's context window"),
        *(
            (f"Inspect through {provider}", inspect, [provider], "success model_length")
            for provider in ("vllm", "openai-api/samebit", "openai", "anthropic")
        ),
    ]
    for what, flags in ("a turn with a tool", []), ("a full context", ["--max-model-len=32"]):
        with Server(model, "--served-model-name=tiny", *flags) as server:
            for name, client, arguments, when_full in clients:
                printed, wanted = client(server.url, *arguments), when_full if flags else ANSWER
                passes = wanted in printed
                yield f"{name}, {what}", wanted if passes else printed[-2000:], passes
