"""The bodies of Kobold's requests. Its names for the samplers are in `aliases.py`."""

from typing import Annotated, Any, Self

from pydantic import Field

from ..aliases import renamed
from ..protocol import MOST_N, Body, Sampled

Key = Annotated[str, Field(max_length=256)]


class StoryBody(Sampled):
    prompt: str
    memory: str = Field("", description="This goes before the prompt, and stays when the prompt's start is cut off.")
    max_length: Annotated[int, Field(ge=1)] | None = None
    max_context_length: Annotated[int, Field(ge=2)] | None = None
    n: Annotated[int, Field(ge=1, le=MOST_N)] = 1
    singleline: bool = False
    genkey: Key = Field("", description="A name by which the request can be checked or aborted.")

    @classmethod
    def respelled(cls, given: dict[str, Any]) -> dict[str, Any]:
        return renamed(super().respelled(given | {"api_type": "koboldcpp"}), {"max_tokens": "max_length"})

    def sampling(self, default_max_tokens: int | None) -> dict[str, Any]:
        given = super().sampling(self.max_length or default_max_tokens)
        return given | {"stop": [*given.get("stop", ()), "\n"]} if self.singleline else given


class StreamedStoryBody(StoryBody):
    n: Annotated[int, Field(ge=1, le=1)] = 1


class KeyBody(Body):
    genkey: Key = ""

    @classmethod
    def parse(cls, content: bytes | bytearray) -> Self:
        return super().parse(content or b"{}")


class CountBody(Body):
    prompt: str
    special: bool = True
