"""Splits a command line, or a --config file, into flags and the words that follow each."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from baton.errors import SetupError
from baton_launcher.arguments import vllm_table
from baton_launcher.arguments.vllm_translations import TRANSLATED
from baton_launcher.flags import Flag

_ONE_WORD = "--model", "--config"
_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


@dataclass
class Given:
    """One use of a flag."""

    name: str  # in Baton's spelling, without `no-`
    typed: str
    words: list[str] = field(default_factory=list)
    path: str = ""  # the `a.b` of `--flag.a.b`
    negated: bool = False

    @property
    def truth(self) -> bool | None:
        """As a switch. None if its value is not a yes or a no."""
        said = _TRUTH.get(" ".join(self.words).lower()) if self.words else True
        return said if said is None else said != self.negated


class Vocabulary:
    """The flags of one command. Those that take a MODEL also know vLLM's."""

    def __init__(self, flags: dict[str, Flag]) -> None:
        self.own = {name: flag for name, flag in flags.items() if not flag.positional}
        self.like_vllm = "--model" in flags and flags["--model"].positional
        self.names = {*self.own, *([*_ONE_WORD, *vllm_table.names()] if self.like_vllm else ())}

    def read(self, typed: str) -> Given:
        name, _, path = typed.partition(".")
        name = name.replace("_", "-")
        if name.startswith("--no-") and name not in self.own:
            positive = self._expand("--" + name.removeprefix("--no-"))
            own = self.own.get(positive)
            if own.is_switch if own else positive not in (*_ONE_WORD, *TRANSLATED):
                return Given(positive, typed, [], path, negated=True)
        return Given(self._expand(name), typed, [], path)

    def knows(self, name: str) -> bool:
        tables = (vllm_table.IGNORED, vllm_table.REFUSED) if self.like_vllm else ()
        return name in self.names or any(vllm_table.look_up(table, name) for table in tables)

    def _expand(self, name: str) -> str:
        """As in vLLM, the start of a name will do where no other flag begins that way."""
        if not self.like_vllm or self.knows(name):
            return name
        if alias := vllm_table.ALIASES.get(name) or vllm_table.ALIASES.get(name[1:]):
            return alias
        longer = [each for each in self.names if each.startswith(name)]
        return longer[0] if len(longer) == 1 else name


def split(arguments: Iterable[str], vocabulary: Vocabulary) -> tuple[list[Given], list[str]]:
    """The flags, and the words that belong to none. A list takes all words up to the next flag."""
    given: list[Given] = []
    loose: list[str] = []
    taker, needs_word, takes_more = loose, False, False
    rest = iter(arguments)
    for word in rest:
        is_flag = re.match(r"--?[^\W\d]|--$", word)
        # A value may begin with a dash, as one key in a few dozen does.
        if not is_flag or (needs_word and not _is_known(word, vocabulary)):
            taker.append(word)
            taker, needs_word = taker if takes_more else loose, False
        elif word == "--":
            loose += rest
        else:
            typed, equals, value = re.sub(r"^-O(?=\w)", "-O=", word).partition("=")
            given.append(flag := vocabulary.read(typed))
            own = vocabulary.own.get(flag.name)
            flag.words += [value] if equals else []
            needs_word = not equals and (not own.is_switch if own else flag.name in _ONE_WORD)
            takes_more = not equals and (own.is_list if own else flag.name not in _ONE_WORD)
            taker = flag.words if needs_word or takes_more else loose
    return given, loose


def _is_known(word: str, vocabulary: Vocabulary) -> bool:
    return vocabulary.knows(vocabulary.read(word.partition("=")[0]).name)


def read_config(path: str, vocabulary: Vocabulary) -> list[Given]:
    """A YAML file with a key for each flag, as vLLM takes it."""
    import yaml  # here, because every start would pay for it

    class Loader(yaml.SafeLoader):
        """It reads 1e7 as a number, as JSON does. PyYAML's own would leave it as text."""

    exponent = re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$")
    Loader.add_implicit_resolver("tag:yaml.org,2002:float", exponent, list("-+0123456789"))

    def word(node: yaml.Node) -> str:
        """A single value stays as it is written, since YAML would read the key 0123 as 83."""
        if isinstance(node, yaml.ScalarNode):
            return str(node.value)
        return json.dumps(loader.construct_object(node, deep=True), default=str)

    given = []
    try:
        with Path(path).expanduser().open("rb") as file:
            loader = Loader(file)
            root = loader.get_single_node()
        if root is None:
            return []
        if not isinstance(root, yaml.MappingNode):
            raise ValueError("it needs a line of the form `flag: value` for each flag")
        loader.flatten_mapping(root)
        for key, node in root.value:
            flag = vocabulary.read("--" + word(key).lstrip("-"))
            items = node.value if isinstance(node, yaml.SequenceNode) else [node]
            flag.words = [word(item) for item in items if not item.tag.endswith(":null")]
            given += [flag] if flag.words else []
    except OSError as error:
        raise SetupError(f"Cannot read --config {path}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        where = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        problem = ", ".join(filter(None, (error.context, error.problem)))
        raise SetupError(f"Cannot read --config {path}: {where}{problem}.") from None
    except yaml.YAMLError:
        raise SetupError(f"--config {path} is not text in UTF-8: save it as that.") from None
    except (ValueError, TypeError, RecursionError) as error:
        raise SetupError(f"Cannot read --config {path}: {error}.") from None
    return given
