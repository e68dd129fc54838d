"""Reading the folders that `qinfer convert` writes. docs/format.md defines them."""

from .checked_file import CheckedFile
from .checkpoint import ConvertedCheckpoint
from .manifest import MANIFEST, Manifest, read_manifest
from .slices import slice_name

__all__ = ["MANIFEST", "CheckedFile", "ConvertedCheckpoint", "Manifest", "read_manifest", "slice_name"]
