"""The fields that are read from OpenAI-compatible responses. Released metrics include this file (Python 3.11)."""

import builtins
from typing import Annotated

from pydantic import BaseModel, Field

Byte = Annotated[int, Field(ge=0, le=255)]


class TokenLogprob(BaseModel):
    token: str
    logprob: float | None = None
    bytes: list[Byte] | None = None

    def encode(self) -> builtins.bytes:
        """Return the token as UTF-8. It can be part of a character, which `token` cannot show."""
        return bytes(self.bytes) if self.bytes else self.token.encode()


class ChatLogprobs(BaseModel):
    content: list[TokenLogprob] | None = None


class ContentPart(BaseModel):
    type: str
    text: str = ""


class ChatMessage(BaseModel):
    content: str | list[ContentPart] | None = None
    refusal: str | None = None

    def get_text(self) -> str:
        if isinstance(self.content, list):
            return "".join(part.text for part in self.content if part.type == "text")
        return self.content or ""


class ChatChoice(BaseModel):
    message: ChatMessage
    finish_reason: str | None = None
    logprobs: ChatLogprobs | None = None


class Usage(BaseModel):
    prompt_tokens: int | None = None


class ChatResponse(BaseModel):
    choices: list[ChatChoice] = Field(min_length=1)
    usage: Usage | None = None


class CompletionLogprobs(BaseModel):
    tokens: list[str] = []
    token_logprobs: list[float | None] = []


class CompletionChoice(BaseModel):
    index: int = 0
    logprobs: CompletionLogprobs | None = None


class CompletionResponse(BaseModel):
    choices: list[CompletionChoice]
