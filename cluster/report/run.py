"""A run's report, from the files that its directory contains so far."""

import functools
import json
from dataclasses import dataclass, replace
from operator import getitem
from pathlib import Path

from ...memory_hierarchy.io.history_files import read_history
from ...protocols.checker.operations import pause_gc
from ...protocols.errors import InputError
from ..config import Config, iterate_config_keys
from ..storage.metrics_log import read_metrics
from ..storage.result_records import EpisodeRecord, ResultsRecord, TurnRecord
from ..storage.run_directory import RunDirectory
from ..training.progress import read_progress
from .curves import build_latency_chart, build_learning_charts, build_result_chart, build_tier_chart
from .page import parse_json_record, write_page
from .timeline import MAX_EXPLAINED_PER_KIND, HistoryAnalysis, analyse_history

TEXT_CHARS = 4000
SOURCE_CHARS = 600
VIEWER_CHARS = 1_000_000
"""Further episodes are omitted once the included ones exceed this many characters."""


@dataclass(frozen=True, slots=True)
class SettingRow:
    key: str
    value: str
    description: str
    changed: bool


def write_run_report(run_directory: RunDirectory) -> Path:
    config, progress = run_directory.require_exists().load_config(), read_progress(run_directory.progress)
    results, episodes = _read_results(run_directory.results), _read_episodes(run_directory.episodes)
    history, history_note = _load_history(run_directory)
    latencies = history.latencies if history else {}
    cache_charts = build_tier_chart(results.caches if results else (), latencies), build_latency_chart(latencies)
    return write_page(
        run_directory.report,
        "run.html",
        name=run_directory.path.name,
        config=config,
        progress=progress,
        results=results,
        result_chart=results and build_result_chart(results),
        learning_charts=build_learning_charts(read_metrics(run_directory.metrics), progress.best),
        cache_charts=[chart for chart in cache_charts if chart],
        history=history,
        history_note=history_note,
        explained_per_kind=MAX_EXPLAINED_PER_KIND,
        episodes=_truncate_episodes(episodes),
        episode_count=len(episodes),
        settings=_list_settings(config),
    )


def _read_results(path: Path) -> ResultsRecord | None:
    return parse_json_record(ResultsRecord, path.read_bytes(), path) if path.exists() else None


def _read_episodes(path: Path) -> list[EpisodeRecord]:
    lines = path.read_bytes().splitlines() if path.exists() else []
    return [parse_json_record(EpisodeRecord, line, path) for line in lines]


def _load_history(run_directory: RunDirectory) -> tuple[HistoryAnalysis | None, str]:
    """Returns the analysed history, and a note on why it is missing or incomplete."""
    note = ""
    if any(run_directory.history_parts.glob("parts-*")):
        note = "The latest run is still going, or was killed. Its operations are merged when it ends or resumes."
    if not run_directory.history.exists():
        return None, note or "This directory has no history, so nothing was checked."
    try:
        with pause_gc():
            events = read_history(run_directory.history)
            return (
                (analyse_history(events), note) if events else (None, "The history is empty, so nothing was checked.")
            )
    except InputError as error:
        return (
            None,
            f"The history could not be checked: {str(error).replace(str(run_directory.history), 'history.jsonl')}",
        )


def _truncate_episodes(episodes: list[EpisodeRecord]) -> list[EpisodeRecord]:
    included_episodes, char_count = [], 0
    for episode in episodes:
        if char_count > VIEWER_CHARS:
            break
        turns = list(map(_truncate_turn, episode.turns))
        included_episodes.append(
            replace(episode, task=_truncate_text(episode.task), answer=_truncate_text(episode.answer), turns=turns)
        )
        char_count += len(repr(included_episodes[-1]))
    return included_episodes


def _truncate_turn(turn: TurnRecord) -> TurnRecord:
    sources = [
        replace(
            source,
            task=_truncate_text(source.task, SOURCE_CHARS),
            reply=_truncate_text(source.reply or "", SOURCE_CHARS),
        )
        for source in turn.sources
    ]
    return replace(turn, reply=_truncate_text(turn.reply), sources=sources)


def _truncate_text(text: str, limit: int = TEXT_CHARS) -> str:
    return text if len(text) <= limit else f"{text[:limit]} … [{len(text) - limit:,} more characters]"


def _list_settings(config: Config) -> list[SettingRow]:
    values, changed_keys = config.model_dump(mode="json"), config.list_differing_keys(Config())  # A dump hides secrets.
    settings = []
    for key, field in iterate_config_keys():
        value = functools.reduce(getitem, key.split("."), values)
        value_text = "unset" if value is None else json.dumps(value, ensure_ascii=False)
        settings.append(
            SettingRow(key, _truncate_text(value_text), (field.description or "").replace("`", ""), key in changed_keys)
        )
    return settings
