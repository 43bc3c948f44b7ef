"""Reads flags as vLLM does: with underscores for dashes, and from the file that --config names."""

import argparse
import difflib
import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, NoReturn

from samebit.frontend.cli.llama_cpp_flags import ADVICE, SYNONYMS

BAD_INPUT = 2


def with_dashes(
    parser: argparse.ArgumentParser,
    args: Iterable[str],
    synonyms: Mapping[str, str] = MappingProxyType({}),
) -> list[str]:
    """Respells each flag that the parser knows only with dashes, or under a synonym."""
    words, known = list(args), parser._option_string_actions
    for index, word in enumerate(words):
        if word == "--":
            break
        flag, equals, value = word.partition("=")
        ours = synonyms.get(flag, flag.replace("_", "-"))
        if flag.startswith("-") and flag not in known and ours in known:
            words[index] = ours + equals + value
    return words


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Leaves out the usage, whose forty flags would bury the message."""
        self.exit(BAD_INPUT, f"samebit: error: {message}; see `{self.prog} --help`\n")


class CommandParser(Parser):
    """Refuses unknown flags itself, so that the error points to the help that lists its own."""

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> tuple[Any, list[str]]:
        parsed = self._parse(args, namespace)
        if getattr(parsed, "config", None) is not None:
            typed = self._find_typed(args, parsed)
            parsed = self._parse(self._read_config(parsed.config))
            vars(parsed).update(typed)
        elif hasattr(parsed, "typed"):  # a command that has defaults of its own to put under these
            parsed.typed = self._find_typed(args, parsed)
        return parsed, []

    def _find_typed(self, args: Iterable[str], parsed: argparse.Namespace) -> dict[str, Any]:
        """Parses again into a namespace of Nones, over which argparse sets no default."""
        typed = self._parse(args, argparse.Namespace(**dict.fromkeys(vars(parsed))))
        return {name: value for name, value in vars(typed).items() if value is not None}

    def _parse(self, args: Iterable[str], namespace: Any = None) -> Any:
        parsed, unknown = super().parse_known_args(with_dashes(self, args, SYNONYMS), namespace)
        if unknown:
            flag = unknown[0].partition("=")[0].replace("_", "-")
            likely = difflib.get_close_matches(flag, self._option_string_actions, n=1, cutoff=0.8)
            advice = ADVICE.get(flag) or (likely and f"did you mean {likely[0]}?")
            self.error(
                f"unrecognized arguments: {' '.join(unknown)}" + (f" ({advice})" if advice else "")
            )
        return parsed

    def _get_option_tuples(self, option_string: str) -> list[Any]:
        """Takes -O3 as -O 3. argparse would also take -p for -pp, and -ot for -o t."""
        is_joined = re.fullmatch(r"-O\d", option_string)
        return super()._get_option_tuples(option_string) if is_joined else []

    def _knows(self, flag: str) -> bool:
        return flag in self._option_string_actions

    def _read_config(self, path: Path) -> list[str]:
        import yaml

        data = path.read_bytes()
        try:
            # YAML would read an API key or a revision such as 0123 as the number 83.
            settings, texts = yaml.safe_load(data) or {}, yaml.load(data, yaml.BaseLoader)
        except yaml.YAMLError as error:
            self.error(f"{path} is not valid YAML: {error}")
        if not isinstance(settings, dict):
            self.error(f"{path} must hold lines such as `port: 8000`")
        words = []
        for name, value in settings.items():
            flag = "--" + str(name).replace("_", "-")
            if not self._knows(flag) or flag in ("--config", "--help"):
                self.error(f"{path} sets {name!r}, which is not a flag that it can set")
            if isinstance(value, bool) and self._option_string_actions[flag].nargs == 0:
                opposite = flag.replace("--", "--no-", 1)
                words += [flag] if value else [opposite] if self._knows(opposite) else []
            elif isinstance(value, list):
                items = [json.dumps(x) if isinstance(x, dict) else str(x) for x in texts[name]]
                words += [flag, *items] if value else []
            elif value is not None:
                text = json.dumps(value, default=str) if isinstance(value, dict) else texts[name]
                words.append(f"{flag}={text}")
        return words
