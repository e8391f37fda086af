"""Turns a command line into Baton's own flags, or into one message about all that is wrong."""

import difflib
import json
import re
import shlex
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

import msgspec

from baton.errors import SetupError
from baton.loading.overrides import merge
from baton_launcher.arguments.vllm_table import IGNORED, REFUSED, VALUES, look_up
from baton_launcher.arguments.vllm_translations import TRANSLATED
from baton_launcher.arguments.words import Given, Vocabulary, read_config, split
from baton_launcher.flags import Flag, read_object

Commands = Mapping[str, dict[str, Flag]]  # each one's flags, by name

# How vLLM's switches begin. Any other flag of vLLM's has a value.
_SWITCH = re.compile("--(enable|disable|trust|use|skip|allow|return|async-scheduling$)")


@dataclass
class Rewritten:
    arguments: list[str]
    notes: list[str] = field(default_factory=list)  # to log
    environment: dict[str, str] = field(default_factory=dict)  # to set


def rewrite(arguments: list[str], commands: Commands, environment: Mapping[str, str]) -> Rewritten:
    """`arguments` begins with the command."""
    if not arguments or arguments[0] not in commands:
        return Rewritten(arguments)
    command, *rest = arguments
    vocabulary = Vocabulary(commands[command])
    given, loose = split(rest, vocabulary)
    if any(flag.name in ("--help", "-h") for flag in given):
        return Rewritten([command, "--help"])
    filed = _from_configs(given, vocabulary) if vocabulary.like_vllm else []
    line = Line(command, commands, vocabulary)
    leading = len(list(takewhile(lambda word: not word.startswith("-"), rest)))
    positionals = line.find_positional(given, loose, filed, leading)
    line.take(filed + given)
    takes_several = vocabulary.like_vllm and "--models" in vocabulary.own
    if takes_several and ("--models" in line.own or len(positionals) > 1):
        entries = [json.dumps({"model": model}) for model in positionals]
        line.own["--models"] = entries + line.own.get("--models", []) or ["[]"]
        positionals = [""]  # Typer wants one, and every entry replaces it
    # Or a server that moved here with its environment would be open to all, in silence.
    if command in ("serve", "router") and not environment.get("BATON_API_KEY"):
        line.take_vllm_key(environment.get("VLLM_API_KEY"))
    line.check()
    flags = [
        (name if word == "true" else f"--no-{name[2:]}")
        if vocabulary.own[name].is_switch
        else f"{name}={word}"
        for name, words in line.own.items()
        for word in words
    ]
    return Rewritten([command, *flags, "--", *positionals], line.notes, line.environment)


def _from_configs(given: list[Given], vocabulary: Vocabulary) -> list[Given]:
    """A flag on the command line replaces a file's, and a later file's replaces an earlier's."""
    filed: list[Given] = []
    for path in reversed(_words_of("--config", given)):
        found = read_config(path, vocabulary)
        if _words_of("--config", found):
            raise SetupError(f"--config {path} names another: give each its own --config.")
        taken = {flag.name for flag in filed + given}
        last = {(flag.name, flag.path): flag for flag in found if flag.name not in taken}
        filed = [*last.values(), *filed]
    return filed


def _words_of(name: str, given: list[Given]) -> list[str]:
    return [word for flag in given if flag.name == name for word in flag.words]


class Line:
    """Gathers a verdict on every flag."""

    def __init__(self, command: str, commands: Commands, vocabulary: Vocabulary) -> None:
        self._command = command
        self._commands = commands
        self._vocabulary = vocabulary
        self.own: dict[str, list[str]] = {}
        self.environment: dict[str, str] = {}
        self.notes: list[str] = []
        self._problems: list[str] = []

    def find_positional(
        self, given: list[Given], loose: list[str], filed: list[Given], leading: int
    ) -> list[str]:
        """Takes it out of `given`, if it is there. `leading` words came before the first flag."""
        wanted = sum(flag.positional for flag in self._commands[self._command].values())
        if wanted and "--models" in self._vocabulary.own:
            wanted = max(leading, 1)  # a stray word among the flags is a slip, and no model
        is_missing = wanted and not _words_of("--models", given + filed)
        if self._vocabulary.like_vllm:
            loose = _words_of("--model", given) + loose or _words_of("--model", filed)
        # Then a list or one of vLLM's flags may have taken it for one more value.
        for flag in given if is_missing and not loose else ():
            foreign_switch = flag.name not in self._vocabulary.own and _SWITCH.match(flag.name)
            if len(flag.words) > 1 or (foreign_switch and flag.words and flag.truth is None):
                return [flag.words.pop()]
        self._problems += [f"{shlex.quote(word)}: No flag takes it." for word in loose[wanted:]]
        return loose

    def take(self, given: list[Given]) -> None:
        uses: dict[str, list[Given]] = {}
        for flag in given:
            uses.setdefault(flag.name, []).append(flag)
        said = {}
        for name, each in uses.items():
            try:
                said[name] = self._take(name, each)
            except ValueError as error:
                self._problems.append(f"{each[-1].typed}: {error}.")
        for name in list(said):
            if name in TRANSLATED:
                self._translate(uses[name][-1].typed, name, said)

    def take_vllm_key(self, key: str | None) -> None:
        if key and "--api-key" not in self.own:
            self.own["--api-key"] = [key]
            self.notes.append("VLLM_API_KEY is read as --api-key.")

    def check(self) -> None:
        for name, words in self.own.items():
            flag = self._vocabulary.own[name]
            try:
                flag.convert(words if flag.is_list else words[0])
            except SetupError as error:
                self._problems.append(str(error))
        self.notes = [note.replace("`", "") for note in self.notes]
        problems = [problem.replace("`", "") for problem in self._problems]
        if len(problems) == 1 and not self.notes:
            raise SetupError(problems[0])
        if problems:
            lines = ["This command line needs changes.", *(f"  {each}" for each in problems)]
            if self.notes:
                lines += ["These can stay:", *(f"  {note}" for note in self.notes)]
            raise SetupError("\n".join(lines))

    def _take(self, name: str, uses: list[Given]) -> str:
        """Returns its value, as translations see it."""
        last, own = uses[-1], self._vocabulary.own.get(name)
        if not self._vocabulary.knows(name):
            raise ValueError(self._unknown(name))
        if own and own.is_switch:
            if last.truth is None:
                raise ValueError("It is a switch, so give it no value, or true or false")
            self.own[name] = [str(last.truth).lower()]
            return self.own[name][0]
        value = _dotted(uses) if any(use.path for use in uses) else " ".join(last.words)
        if self._vocabulary.like_vllm and (reason := look_up(IGNORED, name, value)):
            self.notes.append(f"{last.typed} {value} is ignored. {reason}.")
        elif own or name in TRANSLATED or name in ("--config", "--model"):
            if not all(use.words for use in uses) and name != "--hf-token":
                raise ValueError("It needs a value")
            if own:
                self.own[name] = self._own_words(own, uses, value)
        elif reason := look_up(IGNORED, name):
            self.notes.append(f"{last.typed} is ignored. {reason}.")
        elif last.truth is not False:  # a switch that is off asks for nothing
            raise ValueError(look_up(REFUSED, name) or self._unknown(name))
        return "false" if last.truth is False else value

    def _own_words(self, flag: Flag, uses: list[Given], value: str) -> list[str]:
        if not flag.is_object and any(use.path for use in uses):
            raise ValueError(f"{flag.name} has no parts")
        if flag.is_list:
            return [item for use in uses for word in use.words for item in _items(word)]
        if len(uses[-1].words) > 1:
            raise ValueError("It takes one value, not a list")
        return [VALUES.get(flag.name, {}).get(value, value)]

    def _translate(self, typed: str, name: str, said: dict[str, str]) -> None:
        translate, meaning = TRANSLATED[name]
        try:
            result = translate(said[name], said)
        except ValueError as error:
            self._problems.append(f"{typed}: {error}.")
            return
        flags = {key: value for key, value in result.items() if key.startswith("-")}
        variables = {key: value for key, value in result.items() if key not in flags}
        words = [shlex.join(pair).removesuffix(" true") for pair in flags.items()]
        shown = " ".join([*words, *variables])  # without a variable's value, which may be a secret
        if missing := [key for key in flags if key not in self._vocabulary.own]:
            self._problems.append(f"{typed} is {shown}. {missing[0]}: {self._unknown(missing[0])}.")
            return
        said |= flags
        self.own |= {key: [value] for key, value in flags.items()}
        self.environment |= variables
        self.notes.append(
            f"{typed} is read as {shown}." if result else f"{typed} is ignored. {meaning}."
        )

    def _unknown(self, name: str) -> str:
        having = [
            f"baton {command}"
            for command, flags in self._commands.items()
            if name in Vocabulary(flags).own
        ]
        if having:
            return f"It is a flag of {', '.join(having)}, and not of baton {self._command}"
        names = sorted(self._vocabulary.own)
        # Only for a slip of the fingers: a flag that merely looks alike would mislead.
        alike = difflib.get_close_matches(name, names, 1, cutoff=0.88)
        alike = alike or [each for each in names if each.startswith(name) and len(name) > 4]
        if alike:
            return f"There is no such flag, but there is {' and '.join(alike)}"
        return f"Baton has no such flag. Remove it, or see baton {self._command} --help"


def _items(word: str) -> list[str]:
    """vLLM takes some lists as JSON."""
    try:
        return msgspec.json.decode(word, type=list[str])
    except msgspec.DecodeError:
        return [word]


def _dotted(uses: list[Given]) -> str:
    """`--flag.a.b 1` is `--flag '{"a": {"b": 1}}'`, and `--flag.a+ x,y` gives a list."""
    whole: dict[str, Any] = {}
    for use in uses:
        text = " ".join(use.words)
        value: Any = text if use.path else read_object(text)
        if use.path.endswith("+"):
            value = text.split(",")
        elif use.path:
            with suppress(ValueError):
                value = json.loads(text.lower() if text in ("True", "False") else text)
        for key in reversed(use.path.removesuffix("+").split(".")) if use.path else ():
            value = {key: value}
        whole = merge(whole, value)
    return json.dumps(whole)
