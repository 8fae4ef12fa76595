"""Turns a command's result or error into its exit code."""

import signal
import sys
import traceback
from collections.abc import Callable

from rltrain.errors import InputError, RunError
from rltrain.system.output import hiding_secrets

# A run that can be resumed exits with PAUSED (EX_TEMPFAIL), or with SIGNALLED plus the signal's number.
ERROR_CODES = (1, 2)  # a failed run, and bad input
PAUSED = 75
SIGNALLED = 128


def exit_code_of(action: Callable[[], int]) -> int:
    """Run `action`, and return its exit code. An expected error prints a message, and any other a traceback."""
    try:
        with hiding_secrets():
            return action()
    except (InputError, RunError) as error:
        from rltrain.system.terminal import plain

        print(f"rltrain: {plain(error)}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt as error:
        print("rltrain: interrupted.", file=sys.stderr)
        return SIGNALLED + getattr(error, "number", signal.SIGINT)
    except BrokenPipeError:
        return SIGNALLED + signal.SIGPIPE
    except OSError as error:
        print(f"rltrain: {error}", file=sys.stderr)
        return 1
    except Exception:
        traceback.print_exc()
        return 1
