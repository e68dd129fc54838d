from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress


@contextmanager
def progress_bar(label: str, total: int, shown: bool = True) -> Iterator[Callable[[int], None]]:
    """Yield a function that advances a bar on stderr. The bar is drawn only on a terminal, and then erased."""
    console = Console(stderr=True)
    hidden = not (shown and console.is_terminal)
    with Progress(console=console, transient=True, redirect_stdout=False, redirect_stderr=False, disable=hidden) as bar:
        task = bar.add_task(label, total=total)
        yield lambda amount: bar.advance(task, amount)
