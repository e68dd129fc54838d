"""What `benchmarks.gpu` writes: a table as it goes, a JSON file that is whole at any moment, and a plot."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

from qinfer.planning.link_cache import SumSpeed
from qkernels.checks import Check

from .gpu_bench import Timing
from .gpu_cases import BANDWIDTH, MATMUL_TARGETS, Case

TABLE_HEAD = "| Work | Model | Size | µs | Share of bandwidth | Speed over peers |\n" + "|---" * 6 + "|"


@dataclass(frozen=True, slots=True)
class Row:
    work: str
    model: str
    size: str
    microseconds: float
    ratios: dict[str, float]  # our speed over each peer's, and our share of the BANDWIDTH
    targets: dict[str, float]  # for some of the ratios

    @classmethod
    def of(cls, case: Case, timing: Timing, bytes_per_s: float) -> Self:
        theirs = {BANDWIDTH: timing.nbytes / bytes_per_s} | timing.peer_seconds
        ratios = {name: seconds / timing.seconds for name, seconds in theirs.items()}
        targets = {name: target for name, target in case.targets.items() if name in ratios}
        return cls(case.work, case.model, case.size, timing.seconds * 1e6, ratios, targets)

    @property
    def line(self) -> str:
        peers = ", ".join(f"{name} {self._judged(name)}" for name in self.ratios if name != BANDWIDTH)
        cells = (self.work, self.model, self.size, f"{self.microseconds:.0f}", self._judged(BANDWIDTH), peers)
        return f"| {' | '.join(cells)} |"

    def _judged(self, name: str) -> str:
        ratio, target = self.ratios[name], self.targets.get(name)
        return f"{ratio:.2f}" + ("" if target is None else f" ({'meets' if ratio >= target else 'misses'} {target:g})")


@dataclass(slots=True)
class Report:
    machine: str
    dtype: str
    toy: bool
    is_complete: bool = False
    bytes_per_s: float | None = None
    checks: list[Check] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    sums: dict[str, SumSpeed] = field(default_factory=dict)  # between all the cards, by NCCL's way
    failures: dict[str, str] = field(default_factory=dict)  # tracebacks, by the name of the work
    skipped: dict[str, str] = field(default_factory=dict)  # why a peer did not run

    def save(self, path: Path) -> None:
        unfinished = path.with_name(f"{path.name}.partial")
        unfinished.write_text(json.dumps(asdict(self), indent=1))
        unfinished.replace(path)

    def plot(self, path: Path) -> None:
        from matplotlib.figure import Figure

        figure = Figure(figsize=(3.6 * len(MATMUL_TARGETS), 3.6), layout="constrained")
        all_axes = figure.subplots(1, len(MATMUL_TARGETS), sharey=True, squeeze=False)[0]
        for axes, kind in zip(all_axes, MATMUL_TARGETS, strict=True):
            own = [row for row in self.rows if row.work == f"{kind} matmul" and "cuBLAS" in row.ratios]
            for model in dict.fromkeys(row.model for row in own):
                ratios = {int(row.size): row.ratios["cuBLAS"] for row in own if row.model == model}
                axes.plot(list(ratios), list(ratios.values()), "o-", label=model)
            targets = {int(row.size): row.targets["cuBLAS"] for row in own if "cuBLAS" in row.targets}
            axes.plot(list(targets), list(targets.values()), "k_", markersize=14, label="target")
            axes.set(xscale="log" if own else "linear", xlabel="tokens", title=kind)
        figure.axes[0].set(ylabel="speed over 16-bit cuBLAS", ylim=(0, None))
        figure.axes[0].legend()
        figure.suptitle(self.machine, fontsize="medium")
        figure.savefig(path)
