"""One line of the doctor's report."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Finding:
    topic: str
    text: str
    advice: str = ""
    is_fault: bool = False
