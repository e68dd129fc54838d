"""Makes a request's prompt: gives the template its tools and its thinking switches in the way that it takes them."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..text.tokenizer import REASONING_FIELDS, Tokenizer
from .formats import CallFormat
from .history import adapt_history, prologue_for
from .plain_tools import plain_function
from .request import ChatRequest, Tool
from .template import TOOL_DEFAULTS, Template

_EFFORT_VARIABLES = ("reasoning_effort", "reasoning_strength")
THINKING_VARIABLES = ("enable_thinking", "thinking", *_EFFORT_VARIABLES)


class Prompt:
    def __init__(self, tokenizer: Tokenizer, template: Template, request: ChatRequest) -> None:
        self._tokenizer, self._template = tokenizer, template
        self._messages = adapt_history(request.messages, template)
        self.final_text: str = self._messages[-1]["content"]
        self._options: dict[str, Any] = {
            "chat_template": prologue_for(self._messages, template) + template.text or None,
            "add_generation_prompt": request.add_generation_prompt,
            "continue_final_message": request.continue_final_message,
        }
        # A model that is shown a tool will call it sooner or later.
        allowed = () if request.tool_choice == "none" else request.allowed_tools
        if request.tool_choice == "required" or allowed is None:
            self._offer(request.tools)  # the grammar does the choosing, and the prefix stays the same
        else:
            self._offer([tool for tool in request.tools if Tool.of(tool).name in allowed])
        thinks = self._set_thinking(request)
        self._options |= request.variables
        self._skips_reasoning = thinks is False and request.add_generation_prompt and template.always_thinks

    def text(self, while_slow: Callable[[], None] | None = None) -> str:
        if self._quotes_a_header():  # gpt-oss's template refuses that, but does not see it while it is tokenized
            return self._tokenizer.decode(self.tokens(), skip_special_tokens=False)
        text = self._tokenizer.render_chat(self._messages, while_slow, **self._options)
        return text + self._empty_reasoning(text)

    def tokens(self) -> list[int]:
        tokens = self._tokenizer.encode_chat(self._messages, **self._options)
        if self._skips_reasoning:
            tail = self._tokenizer.decode(tokens[-16:], skip_special_tokens=False)
            tokens += self._tokenizer.encode(self._empty_reasoning(tail), add_special_tokens=False)
        return tokens

    def _quotes_a_header(self) -> bool:
        channels = self._template.format.channels
        answers = (message for message in self._messages if message["role"] == "assistant")
        texts = (str(answer.get(key)) for answer in answers for key in ("content", *REASONING_FIELDS))
        return channels is not None and any(channels.body in text for text in texts)

    def _empty_reasoning(self, prompt: str) -> str:
        """Return what makes a model with no switch answer at once."""
        if not self._skips_reasoning:
            return ""
        reasoning = self._template.format.reasoning
        is_open = prompt.rstrip().endswith(reasoning.opening.strip())
        return reasoning.closing if is_open else reasoning.opening + reasoning.closing

    def _set_thinking(self, request: ChatRequest) -> bool | None:
        template, effort = self._template, request.reasoning_effort
        wishes = (request.variables.get("enable_thinking"), request.thinking, effort and effort != "none")
        thinks = next((wish for wish in wishes if isinstance(wish, bool)), None)
        if thinks is not None:
            self._options[template.thinking_switch or "enable_thinking"] = thinks
        if effort:
            channels = template.format.channels
            level = channels.efforts.get(effort, effort) if channels else effort
            self._options |= {name: level for name in _EFFORT_VARIABLES if name in template.text}
        return thinks

    def _offer(self, tools: Sequence[Mapping[str, Any]]) -> None:
        if not tools:
            return
        template, calls = self._template, self._template.format.calls
        if template.needs_whole_tools or template.needs_plain_schemas:
            tools = [{**tool, "function": self._function_of(tool)} for tool in tools]
        if template.place_of_tools == "xml_tools":
            self._options["xml_tools"] = list(tools)
        elif template.place_of_tools == "message":
            self._system_message()["tools"] = _listed(tools)
        elif template.place_of_tools is None and calls:
            system = self._system_message()
            system["content"] = "\n\n".join(filter(None, (system["content"], _introduction(tools, calls))))
        else:
            self._options["tools"] = list(tools)

    def _function_of(self, tool: Mapping[str, Any]) -> dict[str, Any]:
        template, given = self._template, tool.get("function", tool)
        function = TOOL_DEFAULTS | {key: value for key, value in given.items() if value is not None}
        if template.needs_plain_schemas:
            return plain_function(function, template.shows_any_name_of_parameter)
        return function

    def _system_message(self) -> dict[str, Any]:
        if self._messages[0]["role"] != "system":
            self._messages.insert(0, {"role": "system", "content": ""})
        return self._messages[0]


def _listed(tools: Sequence[Mapping[str, Any]]) -> str:
    return json.dumps([tool.get("function", tool) for tool in tools], ensure_ascii=False)


def _introduction(tools: Sequence[Mapping[str, Any]], calls: CallFormat) -> str:
    """Return what to tell a model whose template, like DeepSeek-V3's, shows calls but never lists the tools."""
    call = f"{calls.before_name}NAME{calls.after_name}ARGUMENTS{calls.after_arguments}"
    call = f'{{"name": "NAME", "{calls.arguments_key}": ARGUMENTS}}' if calls.arguments_key else call
    return f"You may call these tools:\n{_listed(tools)}\n\nWrite a call as:\n{calls.opening}{call}{calls.closing}"
