"""Times the commands, the Python API and the endpoint on a small input and on ten times as much.

python benchmarks/interfaces.py DIR --tasks F

DIR is a trained run directory, which is copied. F has at least 12,000 questions. No question is used twice by the
models, so caches are cold. Commands are timed from start to exit. Exits with 1 if anything takes over 15 times as long.
"""

import argparse
import itertools
import json
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from openai import OpenAI

from latenthive.actors.tasks.base import Task
from latenthive.actors.tasks.loading import load_tasks
from latenthive.actors.tasks.selection import sample_tasks
from latenthive.cluster import Hive
from latenthive.cluster.storage.run_directory import RunDirectory

SCALES, MAX_RATIO = (1, 10), 15
Timer = Callable[[str, Callable[[], object]], None]


def write_tasks(path: Path, tasks: Sequence[Task]) -> Path:
    path.write_text("".join(json.dumps({"question": task.question, "answer": task.gold}) + "\n" for task in tasks))
    return path


def time_commands(
    time_call: Timer,
    run_directory: Path,
    temporary_directory: Path,
    tasks: Sequence[Task],
    unused_tasks: Iterator[Task],
) -> None:
    def time_command(name: str, *arguments: object) -> None:
        command_line = [Path(sys.executable).with_name("latenthive"), *map(str, arguments)]
        time_call(name, lambda: subprocess.run(command_line, check=True, capture_output=True))

    scale, bank, export = len(tasks) // 1000, temporary_directory / "bank", temporary_directory / "export.jsonl"
    file = write_tasks(temporary_directory / "tasks.jsonl", tasks)
    time_command("score, 1,000 answers", "score", "--tasks", file, "--answers", file)
    time_command("bank add, 1,000 tasks", "bank", "add", bank, file)
    time_command("bank search", "bank", "search", bank, "Who wrote it?")
    time_command("bank stats", "bank", "stats", bank)
    time_command("bank export", "bank", "export", bank, "--vectors", "--out", export)
    time_command("bank import", "bank", "import", temporary_directory / "imported", export)
    time_command("bank backup", "bank", "backup", bank, temporary_directory / "backup")
    time_command("bank restore", "bank", "restore", temporary_directory / "restored", temporary_directory / "backup")
    time_command("bank reshard", "bank", "reshard", bank, 3)
    write_tasks(file, list(itertools.islice(unused_tasks, 16 * scale)))
    time_command("eval, 16 tasks", "eval", run_directory, "--test", file)
    write_tasks(file, list(itertools.islice(unused_tasks, 4 * scale)))
    time_command(
        "collect, 4 groups",
        "collect",
        run_directory,
        "--tasks",
        file,
        "--rollouts",
        temporary_directory / "rollouts.jsonl",
    )


def time_calls(time_call: Timer, hive: Hive, client: OpenAI, scale: int, unused_tasks: Iterator[Task]) -> None:
    def take_questions(count: int) -> list[str]:
        return [task.question for task in itertools.islice(unused_tasks, count * scale)]

    def request_completion(text: str, **options: object) -> object:
        request = {"model": "latenthive", "messages": [{"role": "user", "content": text}], "max_tokens": 16}
        return client.chat.completions.create(**request | options)

    ids: list[str] = []
    time_call("remember, 100 runs", lambda: ids.extend(hive.remember(dict.fromkeys(take_questions(100), "an answer"))))
    time_call("search, 10 in turn", lambda: [hive.search(question) for question in take_questions(10)])
    time_call("recall, 10 in turn", lambda: [hive.recall(question) for question in take_questions(10)])
    time_call("forget, 10 in turn", lambda: [hive.forget(id) for id in ids[: 10 * scale]])
    time_call("generate, a task of 10 questions", lambda: hive.generate(" ".join(take_questions(10))))
    time_call("endpoint, a task of 10 questions", lambda: request_completion(" ".join(take_questions(10))))
    time_call("endpoint, 4 choices", lambda: request_completion(take_questions(1)[0], n=4 * scale))
    stream_options = {"stream": True, "max_tokens": 16 * scale}
    time_call("endpoint, 16 tokens streamed", lambda: list(request_completion(take_questions(1)[0], **stream_options)))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory")
    parser.add_argument("--tasks", required=True)
    arguments = parser.parse_args()
    tasks = sample_tasks(list({task.id: task for task in load_tasks(arguments.tasks)}.values()), None, 0)
    unused_tasks, seconds = iter(tasks), defaultdict(list)

    def time_call(name: str, function: Callable[[], object]) -> None:
        start_time = time.perf_counter()
        function()
        seconds[name].append(time.perf_counter() - start_time)

    with tempfile.TemporaryDirectory() as temporary_directory:
        run_directory = shutil.copytree(
            RunDirectory(arguments.directory).require_exists().path, Path(temporary_directory) / "run"
        )
        for scale in SCALES:
            time_commands(
                time_call,
                run_directory,
                Path(tempfile.mkdtemp(dir=temporary_directory)),
                tasks[: 1000 * scale],
                unused_tasks,
            )
        settings = {"sampling.ignore_stop_tokens": True, "sampling.max_new_tokens": 16}
        key = secrets.token_hex()
        with (
            Hive(run_directory, overrides=settings) as hive,
            hive.serve(key) as url,
            OpenAI(base_url=url, api_key=key) as client,
        ):
            time_calls(lambda _, function: function(), hive, client, 1, unused_tasks)  # Warms up.
            for scale in SCALES:
                time_calls(time_call, hive, client, scale, unused_tasks)
    print(f"{'seconds':34} {'small':>7} {'10x':>7} {'ratio':>6}")
    for name, (small_seconds, large_seconds) in seconds.items():
        print(f"{name:34} {small_seconds:7.2f} {large_seconds:7.2f} {large_seconds / small_seconds:6.1f}")
    return int(any(large_seconds > MAX_RATIO * small_seconds for small_seconds, large_seconds in seconds.values()))


if __name__ == "__main__":
    sys.exit(main())
