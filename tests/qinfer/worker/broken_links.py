"""Makes CPU ranks take NCCL's path, over gloo groups that fail as broken peer-to-peer links do.

`break_links` has every new process install the fault, through a sitecustomize module.
"""

import os
import time

import torch.distributed as dist

from qinfer.planning.nccl import spelled_settings, user_settings
from qinfer.planning.placement import Placement
from qinfer.worker import link_check, rank_models
from tests.processes import ROOT

DEADLINE_S = 2


def break_links(monkeypatch, folder, fault):
    """Return the file that gets a line for each rank that begins to load, with its settings for NCCL."""
    loads = folder / "loads"
    loads.touch()
    (folder / "sitecustomize.py").write_text(
        "import os, sys\n"
        "if 'RANK' in os.environ or 'qinfer.worker' in ' '.join(sys.orig_argv):\n"
        f"    from {__name__} import install\n"
        f"    install({fault!r}, {str(loads)!r})\n"
    )
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(folder), str(ROOT)]))
    monkeypatch.delenv("NCCL_P2P_DISABLE", raising=False)
    monkeypatch.setattr(Placement, "uses_nccl", True)
    return loads


def install(fault, loads):
    def uses_p2p():
        return os.environ.get("NCCL_P2P_DISABLE") != "1"

    Placement.uses_nccl = True
    if fault == "hang" and uses_p2p():
        link_check.DEADLINE_S = DEADLINE_S
    new_group, all_reduce, recv, load_rank_weights = (
        dist.new_group,
        dist.all_reduce,
        dist.recv,
        rank_models.load_rank_weights,
    )
    new_subgroups, links = dist.new_subgroups, []

    def link(group, backend):
        links.extend([group] * (backend == "nccl"))
        return group

    def disturb(tensor, group, operation):
        """Only the last rank suffers, and wrong values come only at the end of a large transfer."""
        if group not in links or dist.get_rank() < dist.get_world_size() - 1:
            return
        if fault == "error":
            raise dist.DistBackendError("NCCL error: unhandled system error\nLast error:\nNo room in /dev/shm")
        if fault == "hang" and uses_p2p():
            time.sleep(600)
        if fault == f"wrong {operation}" and uses_p2p() and tensor.nbytes > 1 << 20:
            tensor[-1, -1] = 0

    def faulty_all_reduce(tensor, group=None):
        all_reduce(tensor, group=group)
        disturb(tensor, group, "sum")

    def faulty_recv(tensor, source, group=None):
        recv(tensor, source, group=group)
        disturb(tensor, group, "send")

    def noted_load(*arguments):
        with open(loads, "a") as file:  # noqa: PTH123
            print(spelled_settings(user_settings()), file=file)
        return load_rank_weights(*arguments)

    dist.new_group = lambda backend: link(new_group(backend="gloo"), backend)
    dist.new_subgroups = lambda size, timeout, backend: [link(new_subgroups(size, timeout=timeout)[0], backend)]
    dist.all_reduce, dist.recv, rank_models.load_rank_weights = faulty_all_reduce, faulty_recv, noted_load
