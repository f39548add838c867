"""`latenthive rollback`."""

from ...protocols.errors import InputError
from .output import DirectoryArgument, JsonFlag, print_result


def roll_back_composer(directory: DirectoryArgument, as_json: JsonFlag = False) -> None:
    """Undo the endpoint's training: restore the composer that was current before it."""
    from ..storage.run_directory import RunDirectory
    from ..training.progress import read_progress, write_progress

    run_directory = RunDirectory(directory).require_exists()
    with run_directory.hold_lock():
        progress = read_progress(run_directory.progress)
        if (digest := progress.before_serving) is None:
            raise InputError(
                f"The endpoint has not trained the composer of {run_directory.path}, so there is nothing to undo."
            )
        write_progress(
            run_directory.progress, progress.model_copy(update={"current": digest or None, "before_serving": None})
        )
    print_result(
        as_json, {"composer": digest or None}, lambda: f"The composer is {digest or 'the untrained one'} again."
    )
