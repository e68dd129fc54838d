from pathlib import Path


class QinferError(Exception):
    """An expected failure. Its message is one line that names the cause and the way out."""


class OutOfMemoryError(QinferError):
    """For callers that have another way to try."""


def first_line(error: BaseException) -> str:
    """The gist of another library's error, for use inside one of ours."""
    return next((line.strip() for line in str(error).splitlines() if line.strip()), type(error).__name__)


def unreadable(path: Path, error: OSError) -> QinferError:
    if isinstance(error, FileNotFoundError) and path.is_symlink():
        return QinferError(
            f"{path} is a link to a file that is gone. Copy a folder from the Hub's cache with `cp -rL`, which follows "
            "links, or download it again."
        )
    return QinferError(f"Cannot read {path}: {error.strerror}. Check the folder, or download it again.")
