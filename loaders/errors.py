class QinferError(Exception):
    """An expected failure. Its message is one line that names the cause and the way out."""


def first_line(error: BaseException) -> str:
    """The gist of another library's error, for use inside one of ours."""
    return next((line.strip() for line in str(error).splitlines() if line.strip()), type(error).__name__)
