"""Gives a prepared request its grammar, in lanes that no request without one waits in."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from baton_router.api.errors import ApiError
from baton_router.api.exchange import Exchange
from baton_router.api.run import PreparedRequest
from baton_router.api.served import Served
from baton_router.text import trial
from baton_router.text.dialect import Unenforceable
from baton_router.text.grammar import Grammar
from baton_router.text.lark import GrammarTooLarge


class GrammarSpec(NamedTuple):
    param: str  # the field to blame if it cannot be enforced
    size: int  # of its schemas, in bytes
    build: Callable[[], Grammar]


async def enforce(
    prepared: PreparedRequest, specs: list[GrammarSpec], served: Served, exchange: Exchange
) -> PreparedRequest:
    """The last of `specs` is enforced. Any before it are its parts, to find the one at fault."""
    if not specs:
        return prepared
    for spec in specs:
        grammar, has_passed = await served.grammar_lanes.of(spec.size).run(partial(_build, spec))
        lane = served.trial_lanes.of(len(grammar.lark))
        if not has_passed and (fault := await lane.run(partial(trial.fault, grammar.lark))):
            raise _refusal(spec, grammar.dialect.explain(fault))
    exchange.hold(len(grammar.lark))
    generations = [
        dataclasses.replace(each, sampling=replace(each.sampling, grammar=grammar.lark))
        for each in prepared.generations
    ]
    return dataclasses.replace(prepared, generations=generations)


def _build(spec: GrammarSpec) -> tuple[Grammar, bool]:
    try:
        grammar = spec.build()
    except GrammarTooLarge:
        raise _refusal(spec, Unenforceable("its grammar is too large", "Make it simpler")) from None
    except Unenforceable as error:
        raise _refusal(spec, error) from None
    return grammar, trial.has_passed(grammar.lark)


def _refusal(spec: GrammarSpec, error: Unenforceable) -> ApiError:
    has_strict = spec.param.partition(".")[0] in ("tools", "response_format", "text")
    otherwise = ", or set `strict` to false" if error.can_be_skipped and has_strict else ""
    return ApiError(spec.param, f"Baton cannot enforce this: {error}{otherwise}.")
