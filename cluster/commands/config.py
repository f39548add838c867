"""`latenthive config`."""

from typing import Annotated

import typer

from .output import JsonFlag, SetOption, print_result


def print_config(
    config_file: Annotated[
        str | None, typer.Argument(metavar="[CONFIG.toml]", help="A config file, or the preset `paper`.")
    ] = None,
    overrides: SetOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Check a config, and print every key with its value and meaning."""
    from ..config import load_config

    loaded_config = load_config(config_file, overrides)
    loaded_config.check_plugins()
    if as_json:
        print_result(as_json, loaded_config.model_dump(mode="json"), str)
    else:
        print(loaded_config.to_toml(), end="")
