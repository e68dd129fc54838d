"""Run `qinfer plan` with the given arguments, and draw its output as the README shows it."""

import io
import os
import shlex
import subprocess
import sys
from pathlib import Path

import click
from rich.console import Console
from rich.terminal_theme import TerminalTheme
from rich.text import Text

_COLUMNS = 100
_COLOURS = [
    (70, 76, 86),
    (255, 123, 114),
    (86, 211, 100),
    (227, 179, 65),
    (88, 166, 255),
    (210, 168, 255),
    (86, 212, 221),
    (230, 237, 243),
]
_THEME = TerminalTheme((13, 17, 23), _COLOURS[-1], _COLOURS, [(110, 118, 129), *_COLOURS[1:]])
# rich's own frame loads a font from the web.
_FRAME = """\
<svg viewBox="0 0 {width} {height}" xmlns="http://www.w3.org/2000/svg">
<style>
.{unique_id}-matrix {{ font-family: "DejaVu Sans Mono", Menlo, Consolas, monospace; font-size: {char_height}px }}
{styles}
</style>
<defs>{lines}</defs>
{chrome}
<g transform="translate({terminal_x}, {terminal_y})" class="{unique_id}-matrix">{matrix}</g>
</svg>
"""


@click.command(help=__doc__, context_settings={"ignore_unknown_options": True})
@click.argument("picture", type=Path)
@click.argument("arguments", nargs=-1)
@click.option("--folder", type=Path, help="Run it there.")
def main(picture: Path, arguments: tuple[str, ...], folder: Path | None) -> None:
    terminal = {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": str(_COLUMNS), "PYTHONIOENCODING": "utf-8"}
    command = ["qinfer", "plan", *arguments]
    output = subprocess.check_output([sys.executable, "-m", *command], cwd=folder, env=os.environ | terminal)
    console = Console(record=True, width=_COLUMNS, file=io.StringIO())
    console.print(Text(f"$ {shlex.join(command)}\n", "bold"), Text.from_ansi(output.decode().rstrip()), sep="\n")
    console.save_svg(
        str(picture), title="", theme=_THEME, code_format=_FRAME, unique_id="plan", font_aspect_ratio=0.602
    )


if __name__ == "__main__":
    main()
