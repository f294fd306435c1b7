"""GitHub-flavored Markdown as blocks, by way of HTML."""

import re
from collections.abc import Sequence

from lxml.html.defs import tags
from markdown_it import MarkdownIt
from markdown_it.token import Token

from kbvqa_hf.retrieval.parsers.blocks import Block
from kbvqa_hf.retrieval.parsers.html import BLOCK_TAGS, EXCLUDED_TAGS, POSITION_ATTRIBUTE, parse_html

_FRONT_MATTER = re.compile(r"\A(---|\+\+\+) *\n[\w-]+ *[:=].*?\n\1 *$", re.DOTALL | re.MULTILINE)
_KNOWN_TAGS = {*tags, *BLOCK_TAGS, *EXCLUDED_TAGS, "mark", "picture", "source", "time"}


def parse_markdown(text: str) -> list[Block]:
    """Return the blocks of `text` without its front matter, at their line numbers."""
    text = _FRONT_MATTER.sub(lambda match: "\n" * match[0].count("\n"), re.sub(r"\r\n?", "\n", text))
    parser = MarkdownIt("commonmark", {"breaks": True, "maxNesting": 100}).enable(["table", "strikethrough"])
    tokens = parser.parse(text)
    for token in tokens:
        if token.type == "inline":
            _restore_literals(token.children or ())
        elif token.type == "html_block" and token.map:
            lines = enumerate(token.content.split("\n"), token.map[0] + 1)
            token.content = "\n".join(_mark_position(line, number) for number, line in lines)
        elif token.type in ("fence", "code_block") and token.map:
            # The renderer would put the attribute on <code>, which is not a block.
            start = token.map[0] + (2 if token.type == "fence" else 1)
            code = token.content.replace("&", "&amp;").replace("<", "&lt;")
            token.type, token.content = "html_block", _mark_position("<pre>", start) + f"{code}</pre>"
        elif token.nesting == 1 and token.map:
            token.attrSet(POSITION_ATTRIBUTE, token.map[0] + 1)
    return parse_html(f"<body>{parser.renderer.render(tokens, parser.options, {})}")


def _mark_position(html: str, line: int) -> str:
    return re.sub(r"<[a-zA-Z][\w-]*(?=[\s/>]|$)", rf'\g<0> {POSITION_ATTRIBUTE}="{line}" ', html)


def _restore_literals(tokens: Sequence[Token]) -> None:
    """Turn back into text what is markup only by accident: the asterisks of `2*3*4`, and a tag such as `<name>`."""
    is_literal_stack = []
    for previous, token in zip([None, *tokens], tokens, strict=False):
        if token.type in ("em_open", "strong_open"):
            pattern = r"[0-9A-Za-z]" if token.type == "em_open" else r"[0-9]"
            previous_character = previous.content[-1:] if previous and previous.type == "text" else ""
            is_literal = re.match(pattern, previous_character) is not None
            is_literal_stack.append(is_literal)
        elif token.type in ("em_close", "strong_close"):
            is_literal = is_literal_stack.pop()
        else:
            tag = re.match(r"</?([\w-]+)", token.content) if token.type == "html_inline" else None
            is_literal = tag is not None and tag[1].lower() not in _KNOWN_TAGS
        if is_literal:
            token.type, token.content = "text", token.content or token.markup
