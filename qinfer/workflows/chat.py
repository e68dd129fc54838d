"""The chat of `qinfer run` in a terminal."""

import logging
import re
import sys
from contextlib import suppress

from ..loaders import QinferError
from ..text.tokenizer import Message
from .answering import Encoded, PrintedAnswer, Prompter, stream_in_order, user_message

_log = logging.getLogger("qinfer")

_HELP = """\
/clear  Forget the conversation. The system message stays.
/bye    End the chat. So does Ctrl-D.
/help   Show this.
Ctrl-C stops an answer, and keeps the conversation."""
# Any other line is a message, such as one that begins with a path.
_COMMAND = re.compile(r"/[a-z]+|/\?")


def chat(prompter: Prompter) -> None:
    with suppress(ImportError):
        import readline  # noqa: F401  # gives input() line editing and history

    _say("Type a message, or /help. Ctrl-D ends the chat.")
    history: list[Message] = []
    while (text := _next_line()) is not None:
        match text.strip().lower():
            case "/bye" | "/exit" | "/quit":
                return
            case "/help" | "/?":
                _say(_HELP)
            case "/clear":
                history = []
                _say("The conversation is cleared.")
            case command if _COMMAND.fullmatch(command):
                _say(f"There is no command {command}. /help lists them.")
            case _:
                history = _take_turn(prompter, history, text)


def _take_turn(prompter: Prompter, history: list[Message], text: str) -> list[Message]:
    """Answer a message, and return the new history. An answer that was stopped stays in it as far as it got."""
    messages, answer = [*history, user_message(text)], None
    try:
        answer = PrintedAnswer(prompter.engine, _fit(prompter, messages), prompter.params)
        stream_in_order(prompter.engine, [answer])
    except KeyboardInterrupt:
        print(flush=True)
    except QinferError as error:
        if prompter.engine.client.ending or answer:
            raise
        _log.warning(error)
    if prompter.raw or answer is None or not answer.completion.output.token_ids:
        return history
    return [*messages, answer.message]


def _fit(prompter: Prompter, messages: list[Message]) -> Encoded:
    """Encode the chat, dropping its oldest turns from `messages` until there is room for an answer."""
    context, count = prompter.engine.context, len(messages)
    room = context - min(prompter.params.max_tokens or context, context // 2)
    while len((prompt := prompter.encode(messages)).tokens) > room and len(messages) > 1:
        del messages[:2]
    if len(messages) < count:
        _log.warning("The context is full, so the oldest turns are left out.")
    return prompt


def _next_line() -> str | None:
    text = ""
    while not text.strip():
        try:
            if sys.stdout.isatty():
                text = input("> ")
            else:
                print("> ", end="", file=sys.stderr, flush=True)
                text = input()
        except EOFError:
            _say("")
            return None
    return text


def _say(text: str) -> None:
    print(text, file=sys.stderr)
