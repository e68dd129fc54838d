"""`qinfer plan`: its flags."""

import json
from dataclasses import asdict
from typing import Any

import click

from .shared import given_options, model_options


@click.command()
@click.argument("model", required=False)
@click.option("--gpus", metavar="CARDS", help="Such as 4xL4, 3090,3060 or 2x24GiB.  [default: this machine's]")
@click.option("--ram", type=float, metavar="GIB", help="The machine's RAM.  [default: what is free; with --gpus, any]")
@click.option(
    "--ram-bandwidth", type=float, metavar="GB/S", help="How fast it is read.  [default: measured; with --gpus, 40]"
)
@click.option("--json", "as_json", is_flag=True, help="Print the plan as one JSON object.")
@model_options
def plan(gpus: str | None, ram: float | None, ram_bandwidth: float | None, as_json: bool, **flags: Any) -> int:
    """Say whether a model fits, before it is downloaded.

    It reads only the config and the headers of the weight files. Unless flags say otherwise, it uses every card and
    picks the best quality that fits. The exit status is 1 if the model does not fit.
    """
    from ..config.options import parse_options
    from ..workflows.plan import forecast
    from .plan_view import show

    result = forecast(parse_options(**given_options(flags)), gpus, ram, ram_bandwidth)
    if as_json:
        print(json.dumps(asdict(result)))
    else:
        show(result)
    return 0 if result.fits else 1
