"""Where in a prompt to keep checkpoints."""

from collections.abc import Iterable

from baton.cache.tree import Match

TAIL_TOKENS = 8  # chat templates rewrite a prompt's last few tokens on the next turn
TAIL_HINT_TOKENS = 32  # a hint this near the end knows better
MIN_SAVING = 8
MIN_BRANCH_SAVING = 32
SPARSE_TOKENS = 8192


def choose_marks(length: int, match: Match, hints: Iterable[int], forks: bool = False) -> list[int]:
    """Ascending, and all before the last token, which has to be computed for its logits.

    A prompt that `forks` into several choices has a hint there for them, whatever its template.
    """
    wanted = {min(hint, length - 1) for hint in hints}
    for_later_turns = wanted - {length - 1} if forks else wanted
    if not any(hint >= length - TAIL_HINT_TOKENS for hint in for_later_turns):
        wanted.add(length - TAIL_TOKENS)
    if match.shared - match.resume >= MIN_BRANCH_SAVING:
        wanted.add(match.shared)
    wanted.update(range(SPARSE_TOKENS, length - SPARSE_TOKENS // 2, SPARSE_TOKENS))
    marks = [match.resume]
    for position in sorted(wanted):
        if position - marks[-1] >= MIN_SAVING:
            marks.append(position)
    return marks[1:]
