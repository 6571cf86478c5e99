"""One exception for each status of the C library, one for dropped jobs and one for engines."""


class SparrowError(Exception):
    """The base of all Sparrow's errors. Its message is one line that names the cause."""


class InvalidError(SparrowError, ValueError):
    """An argument is wrong, or the object is closed: correct the call."""


class NoMemoryError(SparrowError, MemoryError):
    """Memory ran out, and nothing was changed."""


class FileError(SparrowError, OSError):
    """A file could not be read or written. Nothing partial is left."""


class FormatError(SparrowError):
    """Input is damaged, too new, or beyond a limit."""


class MismatchError(SparrowError):
    """Weights are not the ones expected, as with a wrong base."""


class UnreachableError(SparrowError):
    """There is no connection to the hub: try again later."""


class DeniedError(SparrowError):
    """The token, role or certificate is wrong, or a newer trainer has taken over."""


class WaitTimeoutError(SparrowError, TimeoutError):
    """A wait ran out. The call can be repeated."""


class RefusedError(SparrowError):
    """The hub declined the request, and the message says why."""


class CancelledError(SparrowError):
    """The work was stopped before it finished."""


class DroppedError(SparrowError):
    """A job was given up after all its attempts, and the message says why."""


class EngineLostError(SparrowError):
    """Raised by an engine that has died or lost its weights, so that its actor builds another."""


BY_STATUS: dict[int, type[SparrowError]] = {
    1: InvalidError,
    2: NoMemoryError,
    3: FileError,
    4: FormatError,
    5: MismatchError,
    6: UnreachableError,
    7: DeniedError,
    8: WaitTimeoutError,
    9: RefusedError,
    10: CancelledError,
}
