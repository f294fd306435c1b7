"""Extraction of a short answer, or of one of the choices, from a chat model's reply."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from string import ascii_uppercase

from kbvqa_hf.processing.prompts import NOT_STATED
from kbvqa_hf.utils.reasoning import mask_matches

MAX_SHORT_ANSWER_WORDS = 4

_DECORATION = ' \t\r\n*_`"\N{LEFT DOUBLE QUOTATION MARK}\N{RIGHT DOUBLE QUOTATION MARK}'
_APOSTROPHE = "['\N{RIGHT SINGLE QUOTATION MARK}]"
_DASH = "[-\N{EN DASH}\N{EM DASH}]"
_FENCE = re.compile(r"```(?:\w+(?=\r?\n))?")
_JSON_ANSWER = re.compile(r'"answer"\s*:\s*("(?:[^"\\]|\\.)*"|[^\s,}]+)')
_TAGGED_ANSWER = re.compile(r"(?s)<answer>(.{1,2000}?)</answer>|\\boxed\{(?:\\text\{)?([^{}]+)\}")
_NEXT_EXAMPLE = re.compile(r"(?m)(?<=\n)(?:Question|Photo|Document):")
_LINE_MARKUP = re.compile(r"(?m)^ *(?:#{1,6}|[-*>•]) ")
_INTERJECTION = re.compile(
    r"(?i)^\s*(?:(?:sure(?: thing)?|certainly|of course|ok(?:ay)?|alright|absolutely|hmm|well"
    r"|(?:good|great) question|no problem)[!,.]\s+)+(?=\S)"
)
_PREAMBLE = re.compile(
    rf"(?i)(?:here(?: is|{_APOSTROPHE}s| you go)|let(?: me|{_APOSTROPHE}s)|i{_APOSTROPHE}d be happy)\b[^:.\n]*[:.]\s*"
)
_LABEL = re.compile(
    r"(?i)\b(?P<final>final )?(?:(?<!n.t )(?<!not )answer(?: to [^:.\n]{1,40}?)?|correct (?:option|choice))"
    r"\**(?: is\b:?| would be\b:?|:| - )"
)
_CLOSING_EMPHASIS = re.compile(r"\*+(?=\s)")
_BOLD = re.compile(r"\*\*([^*\n]*[^*\s:])\*\*(?!:)")
_SUBJECT = re.compile(
    r"(?i)(?:(?:based on|according to|from) the \w+, )?(?:i (?:think|believe|choose|pick|would (?:say|choose)) )?"
    rf"(?:(?:(?:it|this|that)(?: is|{_APOSTROPHE}s)|they are) (?:(?-i:an?|the) )?)?(?:probably |most likely )?"
)
_EXPLANATION = re.compile(
    # The end of a sentence, but not of an initial or an abbreviation.
    r"(?<!\b[A-Za-z])(?<!\b(?:St|Mr|Ms|Dr|Mt|Jr|vs))(?<!\b(?:Mrs|Inc))[.!]\s+(?=[A-Z(*])"
    r"|(?i:\.\s+(?:it|the|this|that|they)\b)"
    # A reason, or a comment on the answer.
    r"|(?i:,? (?:because|since (?:it|the))\b|, (?:since|as|which|based on|given)\b|\s\(?(?:explanation|reason|note):)"
    r"|(?i: is (?:correct|the (?:\w+ )?answer)\b)"
    # A clause after a dash, a colon or a comma, or three words in parentheses.
    rf"|(?i:(?: {_DASH} |\N{{EM DASH}}|[;:,] )(?:it|its|this|that|they)\b)"
    rf"|(?i:(?: {_DASH} |\N{{EM DASH}}|[;:] )(?:the|an?) )"
    r"|\s\((?:[^\s()]+ ){2}"
    # Whatever follows "yes" or "no".
    r"|(?i:(?:(?<=^yes)|(?<=^no))(?:[,.!]\s(?!\d)| (?:it|they|he|she|there|this|that)\b))"
)
_REFUSAL = re.compile(
    rf"(?i)^(?:(?:i(?: am|{_APOSTROPHE}m) )?sorry[,.] |i apologi[sz]e|as an ai\b|(?:no idea|not sure|unsure)\b)"
    rf"|\bi (?:do not|don{_APOSTROPHE}t|cannot|can not|will not|(?:can|won){_APOSTROPHE}t|have no) (?!believe)\w"
    rf"|\bi(?: am|{_APOSTROPHE}m) (?:not (?:sure|able|certain)|unable|unsure|sorry|afraid)\b"
    rf"|\b(?:(?:cannot|can{_APOSTROPHE}t)(?: be)?|(?:unable|impossible|not possible|no way) to)"
    r" (?:determine|tell|answer|say)"
    rf"|(?:not|n{_APOSTROPHE}t)(?: \w+)? enough (?:information|context)|\binsufficient information"
    r"|\b(?:image|photo|text|caption|description|documents?) do(?:es)? ?n.t"
    r" (?:show|provide|contain|say|mention|specify)"
    r"|\bagainst my (?:guidelines|policy)"
)
_NOT_STATED = re.compile(rf"(?i){NOT_STATED} (?:in|by|on|anywhere)\b")
_LETTER = re.compile(r"(?i:option |choice |letter )?\(?([A-Za-z])(?:\)?$|[).:]\**\s|\s-\s|\s\()")
_WORD = re.compile(rf"(?<![\w.])[-+]?\d+(?:[.,/:]\d+)*(?![\w-])|\w+(?:(?:-|{_APOSTROPHE})\w+)*[+#]*")
_NEGATION = re.compile(rf"(?i)(?:\b(?:not|no|never|neither|nor|without|than)|n{_APOSTROPHE}t)(?: [\w-]+){{0,3}} $")
_ARTICLES = ("a", "an", "the")
_NUMBER_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
_DIGITS = {word: str(number) for number, word in enumerate(_NUMBER_WORDS)}


@dataclass(frozen=True)
class Span:
    """A part of a reply. After choice matching, `text` is the choice and the offsets locate its mention."""

    text: str
    start: int
    end: int

    def slice(self, start: int = 0, end: int | None = None) -> Span:
        text = self.text[start:end]
        return Span(text, self.start + start, self.start + start + len(text))

    def strip(self, characters: str = _DECORATION) -> Span:
        start = len(self.text) - len(self.text.lstrip(characters))
        return self.slice(start, len(self.text.rstrip(characters)))

    def remove_prefix(self, pattern: re.Pattern[str]) -> Span:
        match = pattern.match(self.text)
        return self.slice(match.end()).strip(" \t\r\n") if match else self


def parse_answer(reply: str, choices: Sequence[str] = ()) -> Span | None:
    """Return the answer that a reply states.

    Args:
        reply: Plain text, Markdown, or a JSON object with the key `answer`, without reasoning.
        choices: If given, the answer is exactly one of them, which the reply names or gives the letter of.

    Returns:
        The answer and its offsets in `reply`, or None for a refusal or a reply that states none.

    >>> parse_answer('Sure! **Answer:** "Italy". The flag is Italian.')
    Span(text='Italy', start=19, end=24)
    >>> parse_answer("It is a woman", ["man", "woman"]).text
    'woman'
    """
    body = Span(mask_matches(_FENCE, reply), 0, len(reply)).strip(" \t\r\n")
    if not re.match(r'\{\s*(?:"|$|\})', body.text):
        return _parse_text(body, choices)
    try:
        fields, _ = json.JSONDecoder().raw_decode(body.text)
    except ValueError:
        return None
    value, match = fields.get("answer"), _JSON_ANSWER.search(body.text)
    if not match or not isinstance(value, str | int | float):
        return None
    source = body.slice(*match.span(1)).strip('"')
    if isinstance(value, bool):
        value = "yes" if value else "no"
    answer = _parse_text(replace(source, text=str(value)), choices)
    # Offsets within the value do not apply to a reply that spells it differently, as with escapes.
    return replace(source, text=answer.text) if answer and str(value) != source.text else answer


def has_complete_answer(truncated_reply: str) -> bool:
    """Return whether a short answer and its line were finished before the reply was truncated."""
    answer = parse_answer(truncated_reply)
    if not answer or len(answer.text.split()) > MAX_SHORT_ANSWER_WORDS:
        return False
    return bool(re.match(r"[^\w\n]*\n", truncated_reply[answer.end :]))


def _parse_text(body: Span, choices: Sequence[str]) -> Span | None:
    if choice := _match_whole_choice(body, choices):
        return choice
    line = _select_answer_line(body)
    if choice := _match_whole_choice(line, choices):
        return choice
    sentence = line.slice(0, match.start()) if (match := _EXPLANATION.search(line.text)) else line
    if _REFUSAL.search(sentence.strip().text):
        return None
    bold_matches = list(_BOLD.finditer(sentence.text))
    answer = sentence.slice(*bold_matches[0].span(1)) if len(bold_matches) == 1 else sentence
    answer = _strip_punctuation(answer.strip().remove_prefix(_SUBJECT))
    if choices:
        return (
            _match_whole_choice(answer, choices)
            or _match_mentioned_choice(line if answer.text.lower() in ("yes", "no") else sentence, choices)
            or _match_letter(answer, choices)
        )
    if _NOT_STATED.match(answer.text):
        return answer.slice(0, len(NOT_STATED))
    return answer if answer.text.strip(".!?:-") else None


def _select_answer_line(body: Span) -> Span:
    """Return the text from the start of the answer to the end of its line."""
    if match := _TAGGED_ANSWER.search(body.text):
        body = body.slice(*match.span(match.lastindex or 0))
    elif match := _NEXT_EXAMPLE.search(body.text):
        body = body.slice(0, match.start())
    body = replace(body, text=mask_matches(_LINE_MARKUP, body.text)).strip(" \t\r\n")
    body = body.remove_prefix(_INTERJECTION).remove_prefix(_PREAMBLE)

    first_line = _get_first_line(body)
    if labels := list(_LABEL.finditer(body.text)):
        final_labels = [label for label in labels if label["final"]]
        label = final_labels[-1] if final_labels else labels[0]
        # After a bare answer, "the answer is" starts an explanation, and "Answer:" does not.
        opening = _EXPLANATION.split(first_line.text)[0]
        starts_bare = label.start() > len(opening) and len(opening.split()) <= MAX_SHORT_ANSWER_WORDS
        if final_labels or label[0].endswith(":") or not starts_bare:
            return _get_first_line(body.slice(label.end()).remove_prefix(_CLOSING_EMPHASIS))
    return first_line


def _get_first_line(body: Span) -> Span:
    """Return the first line that is neither blank nor a heading such as "Based on the caption:"."""
    for match in re.finditer(r"[^\n]+", body.text):
        line = body.slice(*match.span()).strip(" \t\r")
        text = line.strip().text
        is_title = text.lower() in ("answer", "final answer") and match.end() < len(body.text)
        if text and not text.endswith(":") and not is_title:
            return line
    return body.slice(0, 0)


def _strip_punctuation(answer: Span) -> Span:
    if answer.text.endswith((".", "!")) and not re.search(r"\b[A-Z]\.[A-Z]\.$", answer.text):
        answer = answer.slice(0, -1).strip()
    return answer.slice(1, -1) if re.fullmatch(r"'.+'", answer.text) else answer


def _match_whole_choice(answer: Span, choices: Sequence[str]) -> Span | None:
    """Return the choice that equals `answer`, ignoring as little as possible."""
    for candidate in (answer, answer.strip(), _strip_punctuation(answer.strip())):
        for normalize in (str, str.casefold, _normalize_choice):
            matches = {choice for choice in choices if normalize(choice) == normalize(candidate.text)}
            if len(matches) == 1 and candidate.text:
                return replace(candidate, text=matches.pop())
    return None


def _normalize_choice(text: str) -> str:
    words = text.casefold().removesuffix(".").split()
    if len(words) > 1 and words[0] in _ARTICLES:
        words = words[1:]
    return " ".join(_DIGITS.get(word, word) for word in words)


def _match_mentioned_choice(sentence: Span, choices: Sequence[str]) -> Span | None:
    """Return the only choice that `sentence` affirms in whole words."""
    words = list(_WORD.finditer(sentence.text))
    folded_words = [word[0].casefold() for word in words]
    mentions: dict[tuple[int, int], set[str]] = {}
    for choice in choices:
        choice_words = _WORD.findall(choice.casefold())
        if len(choice_words) > 1 and choice_words[0] in _ARTICLES:
            choice_words = choice_words[1:]
        if choice_words in ([], ["a"], ["i"], ["yes"], ["no"]):  # Within a sentence, these are ordinary words.
            continue
        for index in range(len(words) - len(choice_words) + 1):
            if folded_words[index : index + len(choice_words)] == choice_words:
                offsets = words[index].start(), words[index + len(choice_words) - 1].end()
                mentions.setdefault(offsets, set()).add(choice)
    affirmed: dict[str, Span] = {}
    covered_until = 0
    for start, end in sorted(mentions, key=lambda offsets: (offsets[0], -offsets[1])):
        is_nested = end <= covered_until
        covered_until = max(covered_until, end)
        if not is_nested and not _NEGATION.search(sentence.text[max(start - 80, 0) : start].replace("*", "")):
            affirmed |= {choice: replace(sentence.slice(start, end), text=choice) for choice in mentions[start, end]}
    return affirmed.popitem()[1] if len(affirmed) == 1 else None


def _match_letter(answer: Span, choices: Sequence[str]) -> Span | None:
    match = _LETTER.match(answer.text)
    if not match or any(len(choice) == 1 and choice.isalpha() for choice in choices):
        return None
    index = ascii_uppercase.index(match[1].upper())
    return replace(answer.slice(*match.span(1)), text=choices[index]) if index < len(choices) else None
