"""The exceptions that the public API raises."""


class FusionPassError(Exception):
    """The base of them all. The message is one short line, written for the user."""


class ModelError(FusionPassError):
    """A model or a file of inputs cannot be read or run."""


class OptionError(FusionPassError, ValueError):
    """An argument has a value that is not allowed."""


class SaveError(FusionPassError):
    """An output could not be written. The input and any older output are whole."""


class MissingRuntimeError(FusionPassError):
    """A runtime or the kernel library is not installed."""


class MismatchError(FusionPassError):
    """The fused model does not give the source's results."""


def brief(error: BaseException, limit: int = 240) -> str:
    """Another library's message, cut down to one line."""
    text = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
    text = " ".join(text.split()) or type(error).__name__
    return text if len(text) <= limit else text[: limit - 3] + "..."
