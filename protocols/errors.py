"""The errors that reach users. A message names the cause and the remedy."""


class HiveError(Exception):
    """The base class of every expected latenthive failure."""


class InputError(HiveError):
    """A file, a setting or an argument is invalid. Retrying does not help."""


class AccessError(InputError):
    """The caller lacks a right."""


class ExpiredSourceError(InputError):
    """A note cites an entry that has expired."""


class TooLongError(InputError):
    """One input exceeds a token limit. A job skips that task, counts it and continues."""


class ServiceError(HiveError):
    """An actor, Redis, the disk or the sandbox failed. This is never scored as a wrong answer."""
