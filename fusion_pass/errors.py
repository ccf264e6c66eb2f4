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


def our_bug(error: Exception) -> str:
    """What to tell a user of an exception that we did not foresee."""
    import traceback  # which is slow to import, and the command's start-up needs this module

    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if "fusion_pass" in frame.filename] or frames
    where = f" in {own[-1].name}" if own else ""
    what = f"{type(error).__name__}{where}: {brief(error, 120)}"
    return f"fusion-pass ran into a bug of its own; please report it ({what})"
