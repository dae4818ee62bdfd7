"""Chooses the positions of a prompt at which a hybrid model's recurrent state is kept.

A snapshot is as large as the KV of several thousand tokens, so a prompt gets only a few.
"""

from tidegate.kvcache.sequence_pages import SequencePages
from tidegate.planning.slabs import MAX_PROMPT_SNAPSHOTS

MIN_GAP = 64  # A snapshot must save this many tokens more than the one before it.
PERIOD = 8192  # A long message gets one after every so many tokens, for a request that changes only its end.


def last_position(sequence: SequencePages) -> int:
    """Returns where a retry resumes: before the assistant's header, which the next turn may render differently."""
    end = sequence.prompt_length - 1  # The last token is always computed.
    return max((position for position in sequence.checkpoints if end - MIN_GAP < position <= end), default=end)


def priority_positions(sequence: SequencePages) -> set[int]:
    """Returns the positions that later requests are most likely to resume from.

    Other conversations start from the first checkpoint, which ends the system prompt. The last but one ends a user's
    message, after which a template may drop the reasoning of all the replies since.
    """
    return {*sequence.checkpoints[:1], *sequence.checkpoints[-2:], last_position(sequence)} - {0}


def choose_positions(sequence: SequencePages, start: int, branch: int) -> list[int]:
    """Returns the positions after `start` in ascending order. At `branch`, the prompt parts from an earlier one."""
    last = last_position(sequence)
    if last <= start:
        return []
    preferred = {*priority_positions(sequence), branch}
    candidates = {*preferred, *sequence.checkpoints, *range(0, last, PERIOD)}
    candidates = {position for position in candidates if start < position < last}
    gap = MIN_GAP
    if len(candidates) >= MAX_PROMPT_SNAPSHOTS:
        gap = max(gap, (last - start) // (MAX_PROMPT_SNAPSHOTS - len(preferred) + 1) + 1)
    chosen = [start]
    for position in sorted(candidates):
        if position - chosen[-1] >= (MIN_GAP if position in preferred else gap):
            chosen.append(position)
    return [*chosen[1:], last]
