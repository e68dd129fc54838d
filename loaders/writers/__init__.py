"""Writing checkpoints, a band of rows at a time."""

from .hf import HfWriter
from .sharded import ShardedWriter
from .writer import Writer

__all__ = ["HfWriter", "ShardedWriter", "Writer"]
