"""What to do, and what to tell the user, when the links between ranks fail their start-up check."""

import os

from ..loaders import QinferError, first_line
from ..planning.nccl import WAYS
from ..planning.placement import Placement

_P2P_DISABLE = "NCCL_P2P_DISABLE"
WITHOUT_P2P = WAYS["no peer-to-peer"]


class LinkError(QinferError):
    """A failed link check. The message is only the cause: the advice depends on how the ranks were started."""


def describe_error(error: Exception) -> str:
    """Return an error as one line, with the cause that NCCL puts at the end."""
    cause = " ".join(str(error).partition("Last error:")[2].split())
    return f"{type(error).__name__}: {first_line(error)} {cause}".strip()


def may_retry_without_p2p(placement: Placement) -> bool:
    """True if NCCL is in use and the user has not set NCCL_P2P_DISABLE, which is never overridden."""
    return placement.uses_nccl and not os.environ.get(_P2P_DISABLE)


def retry_notice(error: LinkError) -> str:
    return (
        f"The links between the GPUs failed their check: {error}. Starting again without peer-to-peer. "
        f"Set {_P2P_DISABLE}=1 to start that way at once."
    )


def final_error(error: LinkError, placement: Placement, under_torchrun: bool, retried: bool) -> QinferError:
    setting = "1" if retried else os.environ.get(_P2P_DISABLE)
    if not placement.uses_nccl:
        way_out = "Check the network and GLOO_SOCKET_IFNAME" if under_torchrun else "Run `qinfer doctor`, or use 1 rank"
        return QinferError(f"The links between the ranks failed their check: {error}. {way_out}.")
    if under_torchrun:
        way_out = (
            f"Set {_P2P_DISABLE}=1 on every machine, and start again. If it is set already, check "
            "NCCL_SOCKET_IFNAME, and run `qinfer doctor` on each machine"
        )
    elif setting == "1":
        way_out = "Try NCCL_SHM_DISABLE=1 as well, or fewer cards. `qinfer doctor` looks for a setting that works"
    else:
        way_out = f"Set {_P2P_DISABLE}=1, or unset it"
    tried = f" with {_P2P_DISABLE}={setting}" if setting and not under_torchrun else ""
    return QinferError(f"The links between the GPUs failed their check{tried}: {error}. {way_out}.")
