"""The typed config. In increasing precedence: the defaults, a preset, the saved or given file, then `--set`."""

import difflib
import functools
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from operator import attrgetter, getitem
from pathlib import Path
from typing import Any, Literal

import tomli_w
from pydantic import BaseModel, Field, ValidationError

from ..actors.engine.settings import EngineSettings
from ..actors.lmpo.settings import LmpoSettings, WarmStartSettings
from ..actors.simulation_settings import SimulationSettings
from ..actors.tasks.settings import TaskSettings
from ..actors.teams.settings import TeamSettings
from ..memory_hierarchy.bank.settings import BankSettings
from ..memory_hierarchy.cache.settings import CacheSettings, FaultSettings
from ..memory_hierarchy.composer.settings import ComposerSettings
from ..memory_hierarchy.designs.settings import MemorySettings
from ..memory_hierarchy.model_settings import ModelSettings
from ..protocols.errors import InputError
from ..protocols.levels import ConsistencySettings
from ..protocols.settings import Settings
from .server.settings import ServeSettings
from .services.settings import ClusterSettings

PRESETS = ("cpu", "paper")
MAX_FILE_BYTES = 1 << 20
DEFAULT_CANDIDATES = 32
ENCODER_WARM_START_STEPS = 150
"""The other read-outs learn everything through the frozen model, so their default warm start is longer."""

Overrides = Sequence[str] | Mapping[str, Any]
"""`key=value` strings, or values by dotted key."""


class RunSettings(Settings):
    tasks: tuple[str, ...] = Field(default=("builtin:tickets-train",), min_length=1, max_length=64)
    """The files that fill the bank and train the composer."""
    test: str | None = None
    """The file that is scored at the end. Unset: the built-in test, or a tenth of your own tasks, held out."""
    test_limit: int = Field(default=500, ge=1)
    """The final evaluation scores a seeded sample of at most this many tasks."""
    validation: int = Field(default=128, ge=1, le=100_000)
    """Training tasks held out to choose the best composer; never more than a quarter of them."""
    team_runs: int = Field(default=512, ge=1)
    """The maximum number of episodes run to seed the bank, or to warm-start, where gold answers are not used."""
    controls: bool = True
    """Whether the final evaluation also scores no memory, text memory, shuffled retrieval and the nearest neighbour."""
    history: bool | None = None
    """Whether `run` records its memory operations in `history.jsonl`. Unset: up to 1,000 LMPO steps."""


class SamplingSettings(Settings):
    max_new_tokens: int | None = Field(default=None, ge=1, le=1 << 17)
    """The reply token limit. Unset: twice the tasks' longest answer, at least 32; in a chat, the model's context."""
    ignore_stop_tokens: bool = False
    """Makes every reply exactly `max_new_tokens` long, for benchmarks."""


class Config(Settings):
    format: Literal[1] = 1
    """The version of this file's format."""
    preset: Literal["cpu", "paper"] = "cpu"
    """The defaults to start from. `paper` has the paper's model, composer and training settings."""
    seed: int = Field(default=0, ge=0, lt=1 << 32)
    """Seeds the composer, the order of tasks and all sampling."""
    run: RunSettings = Field(default_factory=RunSettings)
    tasks: TaskSettings = Field(default_factory=TaskSettings)
    model: ModelSettings = Field(default_factory=ModelSettings)
    engine: EngineSettings = Field(default_factory=EngineSettings)
    sampling: SamplingSettings = Field(default_factory=SamplingSettings)
    team: TeamSettings = Field(default_factory=TeamSettings)
    memory: MemorySettings = Field(default_factory=MemorySettings)
    composer: ComposerSettings = Field(default_factory=ComposerSettings)
    warm_start: WarmStartSettings = Field(default_factory=WarmStartSettings)
    lmpo: LmpoSettings = Field(default_factory=LmpoSettings)
    consistency: ConsistencySettings = Field(default_factory=ConsistencySettings)
    cache: CacheSettings = Field(default_factory=CacheSettings)
    faults: FaultSettings = Field(default_factory=FaultSettings)
    bank: BankSettings = Field(default_factory=BankSettings)
    cluster: ClusterSettings = Field(default_factory=ClusterSettings)
    serve: ServeSettings = Field(default_factory=ServeSettings)
    simulation: SimulationSettings = Field(default_factory=SimulationSettings)

    @property
    def trains_composer(self) -> bool:
        from ..memory_hierarchy.designs.registry import make_design

        return make_design(self.memory).trains_composer

    @property
    def agent_memory(self) -> MemorySettings:
        """`memory` as the agents use it. Only the drafting composer selects among more than `k` runs."""
        selects_sources = self.composer.is_drafting and not self.simulation.enabled
        candidates = (self.memory.candidates or DEFAULT_CANDIDATES) if selects_sources else None
        return self.memory.model_copy(update={"candidates": candidates})

    def check_plugins(self) -> None:
        """Raises if a team or the design cannot be built. Unlike loading the config, this imports user modules."""
        from ..actors.teams.registry import make_team
        from ..memory_hierarchy.designs.registry import make_design

        for team in (self.team.name, *self.team.also):
            make_team(team, self.team, self.seed)
        make_design(self.memory)

    def to_toml(self) -> str:
        """Writes every key below its description, without secrets. Unset keys are commented out."""
        values, lines, section = self.model_dump(mode="json"), [], ""
        for key, field in iterate_config_keys():
            table, _, name = key.rpartition(".")
            if table != section:
                lines += ["", f"[{table}]"]
                section = table
            value = functools.reduce(getitem, key.split("."), values)
            lines.append("# " + " ".join((field.description or "").split()))
            lines.append(f"# {name} =" if value is None else f"{name} = {_format_inline_toml(value)}")
        return "\n".join(lines) + "\n"

    def list_differing_keys(self, other: Config) -> list[str]:
        return [key for key, _ in iterate_config_keys() if attrgetter(key)(self) != attrgetter(key)(other)]

    def override(self, overrides: Overrides) -> Config:
        values = self.model_dump()
        values["cluster"]["redis_url"] = self.cluster.redis_url  # model_dump masks the password.
        return _validate_config(_merge_tables(values, _nest_overrides(overrides)))


def load_config(
    path: Path | str | None = None, overrides: Overrides | None = None, saved_path: Path | None = None
) -> Config:
    """`path` is a TOML file or a preset name. It overrides `saved`, a run directory's config file."""
    file_values = {"preset": str(path)} if str(path) in PRESETS else read_toml(Path(path)) if path else {}
    user_values = _merge_tables(file_values, _nest_overrides(overrides or ()))
    base = read_toml(saved_path) if saved_path else {}
    preset = user_values.get("preset")
    if preset == "paper" and base.get("preset") != preset:
        base = _merge_tables(base, read_toml(Path(__file__).with_name("presets") / "paper.toml"))
    config = _validate_config(_merge_tables(base, user_values))
    if config.composer.is_drafting or "steps" in config.warm_start.model_fields_set:
        return config
    return config.override({"warm_start.steps": ENCODER_WARM_START_STEPS})


def read_toml(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(
                f"{path} is larger than {MAX_FILE_BYTES >> 20} MB, the limit for a config. Check the path."
            )
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read the config {path}: {error.strerror}. Check the path.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML in UTF-8: {error}") from None


def iterate_config_keys(section: type[BaseModel] = Config, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields every dotted key with its pydantic field. A section's keys precede those of its subsections."""
    subsections = {}
    for name, field in section.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            subsections[name] = field.annotation
        else:
            yield prefix + name, field
    for name, subsection in subsections.items():
        yield from iterate_config_keys(subsection, f"{prefix}{name}.")


def _format_inline_toml(value: Any) -> str:
    if isinstance(value, dict):
        return (
            "{"
            + ", ".join(f"{_format_inline_toml(key)} = {_format_inline_toml(item)}" for key, item in value.items())
            + "}"
        )
    if isinstance(value, list):
        return "[" + ", ".join(map(_format_inline_toml, value)) + "]"
    return tomli_w.dumps({"value": value}).removeprefix("value = ").removesuffix("\n")


def _nest_overrides(overrides: Overrides) -> dict[str, Any]:
    pairs = overrides.items() if isinstance(overrides, Mapping) else map(_parse_override, overrides)
    nested: dict[str, Any] = {}
    for key, value in pairs:
        for name in reversed(key.split(".")):
            value = {name: value}
        nested = _merge_tables(nested, value)
    return nested


def _parse_override(override: str) -> tuple[str, Any]:
    key, equals, text = (part.strip() for part in override.partition("="))
    if not (key and equals):
        raise InputError(f"--set {key:.40} has no value. Write it as key=value, such as memory.k=3.")
    if not text.startswith(("[", "{", '"')):
        # Pydantic coerces the text to the field's type, so a column named 2024 stays a str. Empty text unsets the key.
        return key, text or None
    try:
        return key, tomllib.loads(f"value = {text}")["value"]
    except ValueError, RecursionError:
        raise InputError(f'The value of {key} is not valid TOML. Write a list as ["a", "b"].') from None


def _merge_tables(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in changes.items():
        are_both_tables = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
        merged[key] = _merge_tables(merged[key], value) if are_both_tables else value
    return merged


def _validate_config(values: dict[str, Any]) -> Config:
    try:
        return Config.model_validate(values)
    except ValidationError as error:
        raise InputError(
            "\n".join(_format_validation_error(error_details) for error_details in error.errors()[:5])
        ) from None


def _format_validation_error(error_details: Any) -> str:
    key, value = ".".join(map(str, error_details["loc"])), error_details["input"]
    if error_details["type"] == "extra_forbidden":
        while isinstance(value, dict) and value:
            name, value = next(iter(value.items()))
            key += f".{name}"
        close_matches = difflib.get_close_matches(key.lower(), dict(iterate_config_keys()), n=1)
        return f"Unknown config key {key}. " + (
            f"Did you mean {close_matches[0]}?" if close_matches else "See `latenthive config`."
        )
    # A URL or a whole section may hold a password.
    value_suffix = "" if "url" in key or key == "cluster" or isinstance(value, dict) else f" = {value!r:.60}"
    return f"Bad config value {key}{value_suffix}: {error_details['msg'].removeprefix('Value error, ')}."
