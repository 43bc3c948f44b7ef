"""The flags that people bring from llama.cpp and Ollama: ours for each, or what to do instead."""

from types import MappingProxyType


def _by_spelling(table: dict[str, str]) -> MappingProxyType[str, str]:
    return MappingProxyType({flag: text for flags, text in table.items() for flag in flags.split()})


# These mean what one of ours does, in the commands that have it.
SYNONYMS = _by_spelling(
    {
        "-c --ctx-size": "--max-model-len",
        "-n --predict --n-predict": "--max-tokens",
        "-s": "--seed",
        "-sys --system-prompt": "--system",
        "-t --threads": "--num-threads",
        "--temp": "--temperature",
    }
)

ADVICE = _by_spelling(
    {
        "-m --model -hf -hfr --hf-repo": "give the model, such as owner/repo:Q4_K_M, with no flag",
        "-p --prompt": "`samebit generate MODEL PROMPT` takes the prompt with no flag",
        "-f --file": "`samebit generate MODEL - < FILE` reads the prompt from a file",
        "-cnv --conversation -i --interactive": "`samebit chat` holds a conversation",
        "-no-cnv --no-conversation": "`samebit generate --raw` uses no chat template",
        "-r --reverse-prompt": "use --stop",
        "--repeat-penalty --repeat-last-n": "--repetition-penalty counts all tokens, not the last",
        "-ngl --gpu-layers --n-gpu-layers": "the whole model runs on one --device, cpu or cuda",
        "-b --batch-size -ub --ubatch-size": "use --max-num-batched-tokens",
        "-ctk -ctv --cache-type-k --cache-type-v": "--kv-cache-dtype int8 quantizes both",
        "-np --parallel": "use --max-num-seqs",
        "--jinja": "the model's Jinja template is always used",
        "--keepalive": "the model stays loaded until the command ends",
    }
)
