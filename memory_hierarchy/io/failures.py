"""The remedy for a failure of the disk, of SQLite or of a process limit."""

import errno
import resource
import sqlite3

from ...protocols.errors import ServiceError

_READ_ONLY = "Its directory is not writable. Correct the permissions or the mount, or work on a copy."
_NO_SPACE = "Free space on its disk and run again."
_DAMAGED = "It is damaged. Restore it from a backup."
_REMEDIES = {
    **dict.fromkeys((errno.EROFS, errno.EACCES, errno.EPERM, "SQLITE_READONLY", "SQLITE_PERM"), _READ_ONLY),
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT, errno.EFBIG, "SQLITE_FULL"), _NO_SPACE),
    **dict.fromkeys((errno.EMFILE, errno.ENFILE), "Raise the limit on open files (`ulimit -n`)."),
    **dict.fromkeys(("SQLITE_CORRUPT", "SQLITE_NOTADB"), _DAMAGED),
    "SQLITE_CANTOPEN": "Check that its directory is writable, and the limit on open files (`ulimit -n`).",
}


def get_remedy(error: OSError | sqlite3.Error) -> str:
    code = (
        error.errno if isinstance(error, OSError) else "_".join(getattr(error, "sqlite_errorname", "").split("_")[:2])
    )
    return _REMEDIES.get(code, "Check the health of its disk and the free space there.")


def require_open_files(file_count: int, purpose: str) -> None:
    """Raises the soft limit to `file_count` if it is lower. Raises ServiceError if the hard limit is."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft_limit == resource.RLIM_INFINITY or soft_limit >= file_count:
        return
    if hard_limit != resource.RLIM_INFINITY and hard_limit < file_count:
        raise ServiceError(
            f"{purpose} needs up to {file_count} open files, and the limit is {hard_limit}. Raise it with `ulimit -n`."
        )
    resource.setrlimit(resource.RLIMIT_NOFILE, (file_count, hard_limit))
