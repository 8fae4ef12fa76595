"""Puts an error that has ended training into words."""

from rltrain.algorithms.base import Algorithm
from rltrain.errors import InputError, RunError
from rltrain.runs.folder import RunFolder
from rltrain.runtime.memory import OUT_OF_MEMORY, is_out_of_memory
from rltrain.system.imports import own_code
from rltrain.system.tracebacks import describe_error, last_own_line


def describe_failure(error: BaseException, folder: RunFolder) -> str:
    if is_out_of_memory(error):
        return OUT_OF_MEMORY
    if isinstance(error, OSError) and error.strerror:
        return f"cannot write {error.filename or folder.path}: {error.strerror}. Free some space or fix the path."
    return str(error) if isinstance(error, InputError | RunError) else f"{type(error).__name__}: {error}"


def explain_to_user(error: BaseException, folder: RunFolder, algorithm: Algorithm) -> str | None:
    """Return the message to show in place of a traceback, or None if the error should be raised as it is."""
    kind = algorithm.settings.kind
    is_unforeseen = isinstance(error, Exception) and not isinstance(error, InputError | RunError)
    is_from_users_algorithm = ":" in kind and last_own_line(error, own_code(type(algorithm)))
    if is_unforeseen and is_from_users_algorithm and not is_out_of_memory(error):
        message = f"{kind} raised{describe_error(error)}"
        if "require grad" in message:
            message += "\nGradients are off outside a loss: use torch.enable_grad()."
        return message
    return describe_failure(error, folder) if isinstance(error, RunError | OSError) else None
