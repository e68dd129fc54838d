"""`qinfer serve`: its flags."""

import logging
from typing import Any

import click

from ..config.vllm_flags import SWITCHES, WITH_VALUES
from .listed_flags import CommandWithLists
from .shared import given_options, ignored_flags, ignored_options, model_options

# Aphrodite and vLLM need these for routes that are always on here.
_ROUTE_SWITCHES = ("launch_kobold_api", "enable_tokenizer_info_endpoint")
# vLLM needs these for tool calls and reasoning. Here the chat template tells the formats.
_PARSER_SWITCHES = ("enable_auto_tool_choice", "enable_reasoning", "exclude_tools_when_tool_choice_none")
_PARSER_NAMES = ("tool_call_parser", "reasoning_parser")


def _refuse_lora_modules(context: click.Context, option: click.Parameter, value: object) -> None:
    if value:
        raise click.UsageError(f"In place of {option.opts[0]}, --lora ADAPTER applies one adapter to every request.")


@click.command(cls=CommandWithLists)
@click.argument("model", required=False)
@click.option("--host", default="127.0.0.1", show_default=True, metavar="ADDRESS", help="0.0.0.0 is every interface.")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=8000, metavar="N", help="0 picks a free one.  [default: 8000]"
)
@click.option(
    "--api-key",
    "--api-keys",
    multiple=True,
    metavar="KEY...",
    help="Clients must send one of them.  [default: $QINFER_API_KEY]",
)
@click.option(
    "--served-model-name", multiple=True, metavar="NAME...", help="What clients call the model.  [default: MODEL]"
)
@click.option("--chat-template", metavar="FILE", help="A Jinja template in place of the model's.")
@click.option(
    "--default-chat-template-kwargs", metavar="JSON", help='For the template, such as {"enable_thinking": false}.'
)
@click.option(
    "--reasoning-format",
    type=click.Choice(["auto", "none"]),
    default="auto",
    help="none leaves the reasoning in the answer's text.  [default: auto]",
)
@click.option(
    "--max-queued-seqs",
    type=click.IntRange(1),
    default=2048,
    metavar="N",
    help="The most sequences that may run or wait. Further requests get a 429.  [default: 2048]",
)
@click.option(
    "--allowed-origins",
    metavar="LIST",
    help="""The web pages that may call the server, such as '["http://localhost:3000"]'.  [default: none]""",
)
@click.option("--allowed-methods", default="*", hidden=True)
@click.option("--allowed-headers", default="*", hidden=True)
@click.option("--allow-credentials", is_flag=True, hidden=True)
@click.option("--seed", type=int, metavar="S", help="For requests that have no seed.")
@model_options
@click.option("--enable-lora", is_flag=True, callback=_refuse_lora_modules, expose_value=False, hidden=True)
@click.option("--lora-modules", callback=_refuse_lora_modules, expose_value=False, hidden=True)
@ignored_options(_PARSER_SWITCHES, _PARSER_NAMES)
@ignored_options((*_ROUTE_SWITCHES, *SWITCHES, *(f"no_{name}" for name in (*SWITCHES, "enable_lora"))), WITH_VALUES)
def serve(
    host: str,
    port: int,
    api_key: tuple[str, ...],
    served_model_name: tuple[str, ...],
    chat_template: str | None,
    default_chat_template_kwargs: str | None,
    reasoning_format: str,
    max_queued_seqs: int,
    allowed_origins: str | None,
    allowed_methods: str,
    allowed_headers: str,
    allow_credentials: bool,
    **flags: Any,
) -> None:
    """Serve the APIs of OpenAI, Anthropic and Kobold.

    MODEL is a Hub name, a folder, a GGUF file or owner/model:Q4_K_M; the default is
    HuggingFaceTB/SmolLM2-135M-Instruct. The usual flags of vLLM and Aphrodite work too. SIGTERM lets open requests
    finish.
    """
    from ..server.serving import serve
    from ..server.settings import ServerSettings, find_api_keys, read_chat_template, read_cors, read_template_variables

    given, log = given_options(flags), logging.getLogger("qinfer")
    template = None if chat_template is None else read_chat_template(chat_template)
    names = tuple(dict.fromkeys(filter(None, served_model_name))) or (given["model"],)
    variables = read_template_variables(default_chat_template_kwargs) if default_chat_template_kwargs else {}
    cors = read_cors(allowed_origins, allowed_methods, allowed_headers, allow_credentials)
    keys, is_inline = find_api_keys(api_key), reasoning_format == "none"
    settings = ServerSettings(host, port, names, template, max_queued_seqs, keys, variables, cors, is_inline)
    if ignored := [flag for flag in ignored_flags() if flag[2:].replace("-", "_") not in _ROUTE_SWITCHES]:
        log.warning(f"These flags have no meaning here, and are ignored: {', '.join(ignored)}.")
    serve(given, settings)
