"""Removal of reasoning and template tokens from a model's reply. Released metrics include this file (Python 3.11)."""

import re

_REASONING_START = re.compile(
    r"<(?:think|thinking|thought|reasoning)>|\[THINK\]|◁think▷|<\|channel\|?>|^analysis(?=[A-Z])"
)
_REASONING_END = re.compile(
    r"</(?:think|thinking|thought|reasoning)>|\[/THINK\]|◁/think▷|<channel\|>"
    r"|<\|channel\|>final.{0,40}?<\|message\|>|assistantfinal"
)
_REASONING_HEADING = re.compile(
    r"[\s#*]*+"
    r"(?:here(?:'s| is) (?:a|my) )?(?:(?:thinking|thought) process\b.{0,40}|thinking|thought|reasoning)\**:\**",
    re.I,
)
_CONCLUSION_LABEL = re.compile(
    r"(?im)^[#* ]*(?:final )?(?:answer|rating|verdict)\**:|\b(?:the|final) (?:answer|rating)(?: is\b|:)"
)
_LINE = re.compile(r"(?<![ \t])[ \t]*+\S.*")
_REASONING_STEP = re.compile(r"\s|[-*] |\d+[.)] ")
_END_OF_TURN = re.compile(
    r"<\|(?:eot_id|eom_id|im_end|end|endoftext|end_of_text|return|user)\|>|</s>|<eos>|<turn\|>"
    r"|<end_of_(?:turn|utterance)>|<\uff5cend▁of▁sentence\uff5c>"
)
_TEMPLATE_TOKEN = re.compile(
    r"(?:<\|(?:im_start|start_header_id)\|>|<start_of_turn>)(?:assistant|model)"
    r"|<[|\uff5c][^\s<>]{1,40}[|\uff5c]>|<(?:s|bos|pad)>|\[/?INST\]"
)


def mask_matches(pattern: re.Pattern[str], text: str) -> str:
    """Replace each match with as many spaces, so that the remaining characters keep their offsets."""
    return pattern.sub(lambda match: " " * len(match[0]), text)


def find_reasoning_end(reply: str) -> int:
    """Return the offset at which the text after the reasoning starts, or 0 if `reply` starts with none."""
    # Some chat templates write the opening tag themselves.
    if closing_tags := list(_REASONING_END.finditer(reply)):
        return closing_tags[-1].end()
    heading = _REASONING_HEADING.match(reply)
    if not heading:
        return 0
    if labels := list(_CONCLUSION_LABEL.finditer(reply, heading.end())):
        return labels[-1].start()
    # Without a label, the answer is the shortest line after the first line of reasoning and its list of steps.
    lines = list(_LINE.finditer(reply, heading.end()))
    last_step = max((index for index, line in enumerate(lines) if _REASONING_STEP.match(line[0])), default=0)
    answer_line = min(lines[last_step + 1 :], key=lambda line: len(line[0]), default=None)
    return answer_line.start() if answer_line else len(reply)


def mask_reasoning(reply: str, truncated: bool = False) -> str:
    """Return `reply` with spaces in place of its reasoning, its template tokens, and any later turn.

    >>> mask_reasoning("<think>It barks.</think>dog<|eot_id|>").strip()
    'dog'
    """
    if truncated and _REASONING_HEADING.match(reply) and not _REASONING_END.search(reply):
        return ""
    start = find_reasoning_end(reply)
    stops = [match.start() for pattern in (_REASONING_START, _END_OF_TURN) if (match := pattern.search(reply, start))]
    return " " * start + mask_matches(_TEMPLATE_TOKEN, reply[start : min(stops, default=None)])
