"""Gathers the blocks or items of a history into the messages that chat templates read."""

from dataclasses import dataclass, field

from .chat_protocol import MOST_MESSAGES
from .errors import ApiError
from .replies import Json

# An agent cannot take a tool's result out of its history, so a refusal would end its session for good.
LEFT_OUT = "[The tool returned an image or a file. It is left out, since this model takes only text.]"


@dataclass(slots=True)
class _Turn:
    role: str
    call_id: str | None = None
    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)

    def message(self) -> Json:
        message: Json = {"role": self.role, "content": "\n\n".join(self.texts)}
        more = {"tool_call_id": self.call_id, "reasoning_content": "\n\n".join(self.thoughts), "tool_calls": self.calls}
        return message | {key: value for key, value in more.items() if value}


class Transcript:
    """What one role says in a row becomes one message, since some templates need the roles to alternate."""

    def __init__(self, param: str) -> None:
        self._param, self._turns = param, list[_Turn]()

    def add_text(self, role: str, text: str) -> None:
        if text or role == "user":
            self._turn_of(role).texts.append(text)

    def add_reasoning(self, text: str) -> None:
        if text:
            self._turn_of("assistant").thoughts.append(text)

    def add_call(self, call_id: str, name: str, arguments: str) -> None:
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._turn_of("assistant").calls.append(call)

    def add_result(self, call_id: str, text: str) -> None:
        self._turns.append(_Turn("tool", call_id, [text]))

    def refusal_of(self, medium: str) -> ApiError:
        return ApiError(
            400, f"A message has a part of type {medium}, but qinfer takes only text. Leave it out.", self._param
        )

    def messages(self) -> list[Json]:
        if not 0 < (count := len(self._turns)) <= MOST_MESSAGES:
            raise ApiError(400, f"The chat has {count} messages. Send from 1 to {MOST_MESSAGES}.", self._param)
        return [turn.message() for turn in self._turns]

    def _turn_of(self, role: str) -> _Turn:
        if not self._turns or self._turns[-1].role != role:
            self._turns.append(_Turn(role))
        return self._turns[-1]


def function_tool(name: str, description: str | None, parameters: Json | None, is_strict: bool) -> Json:
    function = {"name": name, "description": description, "parameters": parameters, "strict": is_strict}
    return {"type": "function", "function": {key: value for key, value in function.items() if value}}
