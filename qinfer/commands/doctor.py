"""`qinfer doctor`: its flags, and what it prints."""

import click


@click.command()
@click.option("--tune", is_flag=True, help="Also time a few tile sizes on each card, and keep the quickest: minutes.")
def doctor(tune: bool) -> int:
    """Check the cards, the kernels and the links between ranks.

    For each problem, it names the setting that fixes it. With several cards, it also times NCCL's ways to sum
    between them, and later runs use the best. The exit status is 1 if anything is broken.
    """
    from ..doctor.examination import examine

    faults = 0
    for finding in examine(tune):
        mark = (
            click.style("FAULT", fg="red")
            if finding.is_fault
            else click.style("note " if finding.advice else "ok   ", fg="green")
        )
        click.echo(f"{mark}  {finding.topic:<10}  {finding.text}")
        if finding.advice:
            click.echo(f"{'':19}{finding.advice}")
        faults += finding.is_fault
    return min(faults, 1)
