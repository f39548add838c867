"""The endpoint against the built-in teams, on a trained run directory. It stores and trains nothing.

python benchmarks/endpoint.py speed DIR --tasks F [--limit 32] [--rounds 2] [--minutes 10]
python benchmarks/endpoint.py accuracy DIR --tasks F [--limit 200]

Each round's clients run in a new process, on the same machine, and their CPU time counts against the endpoint.
"""

import argparse
import asyncio
import importlib
import itertools
import multiprocessing
import os
import secrets
import sys
import time
from collections.abc import Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from pathlib import Path

import psutil

from latenthive.actors.tasks.base import Task
from latenthive.actors.tasks.grading import grade_answer
from latenthive.actors.tasks.loading import load_tasks
from latenthive.actors.tasks.questions import Question
from latenthive.actors.tasks.selection import sample_tasks
from latenthive.cluster import Hive
from latenthive.cluster.storage.run_directory import RunDirectory

CLIENT_COUNT = 64
FRAMEWORKS = {"AutoGen": "autogen_team", "LangGraph": "langgraph_team"}
SETTINGS = ["team.name=autogen", "memory.grow=false"]

os.environ.update(LANGSMITH_TRACING="false", LANGCHAIN_TRACING_V2="false", AUTOGEN_DISABLE_RUNTIME_TRACING="true")
sys.path.append(str(Path(__file__).parent.parent / "examples"))


def run_groups(
    url: str, key: str, questions: list[str], prompts: dict[str, str], group_size: int, stream: bool
) -> float:
    """What `collect` does, through the official client, with a reward for each episode. Returns tokens a second."""
    import openai

    jobs = ((question, sample_index) for question in questions for sample_index in range(group_size))
    run_id, token_count = secrets.token_hex(4), 0

    async def run_client(client: openai.AsyncOpenAI) -> None:
        nonlocal token_count
        for question, sample_index in jobs:
            group = f"{run_id}-{hash(question)}"
            headers = {"X-Latenthive-Group": group, "X-Latenthive-Episode": f"{group}-{sample_index}"}
            messages = [{"role": "user", "content": question}]
            for role, prompt in prompts.items():
                request = {
                    "model": f"latenthive/{role}",
                    "messages": [{"role": "system", "content": prompt}, *messages],
                }
                if stream:
                    options = {"stream": True, "stream_options": {"include_usage": True}}
                    reply = await client.chat.completions.create(**request, **options, extra_headers=headers)
                    *chunks, last_chunk = [chunk async for chunk in reply]
                    text, usage = "".join(chunk.choices[0].delta.content or "" for chunk in chunks), last_chunk.usage
                else:
                    reply = await client.chat.completions.create(**request, extra_headers=headers)
                    text, usage = reply.choices[0].message.content, reply.usage
                token_count += usage.completion_tokens
                messages.append({"role": "user", "name": role, "content": text})
            await client.post(f"/episodes/{group}-{sample_index}/reward", body={"reward": 0}, cast_to=object)

    async def measure_token_rate() -> float:
        async with openai.AsyncOpenAI(base_url=url, api_key=key, max_retries=0) as client:
            start_time = time.perf_counter()
            await asyncio.gather(*(run_client(client) for _ in range(CLIENT_COUNT)))
            return token_count / (time.perf_counter() - start_time)

    return asyncio.run(measure_token_rate())


def run_framework_example(example: str, url: str, key: str, questions: list[str], prompts: dict[str, str]) -> list[str]:
    return asyncio.run(importlib.import_module(example).answer(url, key, questions, prompts))


class EndpointBenchmark:
    def __init__(self, hive: Hive, url: str, key: str, clients: Executor, tasks: Sequence[Task]) -> None:
        self.hive, self.url, self.key, self.clients = hive, url, key, clients
        self.tasks = sample_tasks(tasks, None, hive.config.seed)
        self.task_counter = itertools.count()
        self.prompts = {
            role: "\n".join(filter(None, (hive.running.roles[role].instructions, tasks[0].instructions)))
            for role in ("assistant", "user_proxy")
        }

    def take_uncached_tasks(self, count: int) -> list[Task]:
        """Questions that no cache holds: the file's next ones, and then numbered copies."""
        tasks = []
        for number in itertools.islice(self.task_counter, count):
            epoch, index = divmod(number, len(self.tasks))
            task = self.tasks[index]
            tasks.append(Question(f"{task.question} ({epoch})", "?", task.instructions) if epoch else task)
        return tasks

    def measure_collect_rate(self, count: int) -> float:
        tasks, start_time = self.take_uncached_tasks(count), time.perf_counter()
        episodes = [episode for group in self.hive.collect(tasks) for episode in group]
        tokens = sum(len(turn.completion.reply_ids) for episode in episodes for turn in episode.turns)
        return tokens / (time.perf_counter() - start_time)

    def measure_endpoint_rate(self, count: int, stream: bool) -> float:
        questions, size = [task.question for task in self.take_uncached_tasks(count)], self.hive.config.lmpo.group_size
        return self.clients.submit(run_groups, self.url, self.key, questions, self.prompts, size, stream).result()

    def compare_speed(self, limit: int, rounds: int, stream: bool) -> None:
        """Both sides get new questions from one file, so caches are cold, and generate the same number of tokens."""
        self.measure_collect_rate(2)
        self.measure_endpoint_rate(2, stream)
        rates: dict[str, list[float]] = {"collect": [], "endpoint": []}
        for number in range(rounds):
            for side in list(rates)[:: -1 if number % 2 else 1]:
                rates[side].append(
                    self.measure_collect_rate(limit) if side == "collect" else self.measure_endpoint_rate(limit, stream)
                )
                print(f"round {number + 1}, {side}: {rates[side][-1]:.0f} tokens/s", flush=True)
        ratio = sum(1 / rate for rate in rates["collect"]) / sum(1 / rate for rate in rates["endpoint"])
        print(f"{CLIENT_COUNT} clients{', streaming,' * stream} reach {ratio:.1%} of collect's token rate")

    def run_soak_test(self, minutes: float, limit: int, stream: bool) -> None:
        start_time = time.monotonic()
        while time.monotonic() - start_time < 60 * minutes:
            rate = self.measure_endpoint_rate(limit, stream)
            memory = ", ".join(f"{name} {size / 2**20:.0f}" for name, size in sorted(get_resident_bytes().items()))
            print(f"{time.monotonic() - start_time:5.0f} s, {rate:.0f} tokens/s, resident MB: {memory}", flush=True)

    def compare_accuracy(self, limit: int) -> None:
        """`eval` excludes a task's own trajectories and a plain request does not, so tasks in the bank are skipped."""
        tasks = [
            task
            for task in self.tasks[:limit]
            if all(hit.entry.task_id != task.id for hit in self.hive.search(task.question).hits)
        ]
        episodes = []
        score = self.hive.evaluate(tasks, on_episode=episodes.append)
        expected = {episode.trajectory.task: episode.trajectory.answer for episode in episodes}
        print(f"eval: {score.accuracy:.1%} of the {len(tasks)} sampled tasks that are not in the bank", flush=True)
        questions = [task.question for task in tasks]
        for name, example in FRAMEWORKS.items():
            answers = self.clients.submit(
                run_framework_example, example, self.url, self.key, questions, self.prompts
            ).result()
            correct_count = sum(
                self.hive.wait(grade_answer(*pair)).success for pair in zip(tasks, answers, strict=True)
            )
            identical_count = sum(
                expected[question] == answer for question, answer in zip(questions, answers, strict=True)
            )
            print(
                f"{name}: {correct_count / len(tasks):.1%}; {identical_count} answers are identical to eval's",
                flush=True,
            )


def get_resident_bytes() -> dict[str, int]:
    """Bytes by kind of process."""
    server = psutil.Process()
    sizes = {"server": server.memory_info().rss}
    for process in server.children(recursive=True):
        try:
            title, size = " ".join(process.cmdline()[:1]), process.memory_info().rss
        except psutil.Error:
            continue
        kind = next(
            (k for k in ("engine", "composer", "agent", "shard", "redis-server") if k in title.lower()), "other"
        )
        sizes[kind] = sizes.get(kind, 0) + size
    return sizes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["speed", "accuracy"])
    parser.add_argument("directory")
    parser.add_argument("--tasks", required=True)
    parser.add_argument("--limit", type=int, help="questions in a round of speed (32), or in accuracy (200)")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--stream", action="store_true")
    parser.add_argument("--minutes", type=float, default=0, help="then keep the load up, and print memory")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    fixed_length = ["sampling.ignore_stop_tokens=true"] if arguments.what == "speed" else []
    key = secrets.token_hex(16)
    with (
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as clients,
        Hive(
            RunDirectory(arguments.directory).require_exists().path,
            overrides=[*SETTINGS, *fixed_length, *arguments.set],
        ) as hive,
        hive.serve(key) as url,
    ):
        if hive.config.simulation.enabled:
            print("The models are simulated.")
        bench = EndpointBenchmark(hive, url, key, clients, load_tasks(arguments.tasks, hive.config.tasks))
        if arguments.what == "accuracy":
            return bench.compare_accuracy(arguments.limit or 200)
        if arguments.rounds:
            bench.compare_speed(arguments.limit or 32, arguments.rounds, arguments.stream)
        bench.run_soak_test(arguments.minutes, arguments.limit or 32, arguments.stream)


if __name__ == "__main__":
    main()
