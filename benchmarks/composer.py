"""Checks a trained run's composer on memory that it was not trained on. It works on a copy of the directory.

python benchmarks/composer.py DIR facts harm cases time --questions F

`facts`: new facts in a new namespace, asked in other words, that come back word for word.
`harm`: replies to --questions that equal those without memory, given an empty bank and given the run's own.
`cases`: replies that hold the expected answer, with a few unrelated entries and with answers of unseen kinds.
`time`: a whole turn on the run's test tasks, one at a time and with cold caches, with latent and with text memory.
"""

import argparse
import asyncio
import json
import random
import shutil
import statistics
import string
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

from latenthive.actors.tasks.builtin_wordings import ADJECTIVES, NOUNS, REQUESTS
from latenthive.actors.tasks.loading import load_tasks
from latenthive.actors.tasks.selection import sample_tasks
from latenthive.cluster import AsyncHive, Hive
from latenthive.cluster.job import load_task_splits
from latenthive.protocols.generation import Sampling

CASES_PATH = Path(__file__).with_name("composer_cases.jsonl")
FACT_COUNT = 200
NAMES = ("Siobhán O'Neill", "Nguyen", "Okonkwo", "Wojciech", "McAllister", "Tanaka", "de la Cruz", "Bjørn", "Priya")
FOREIGN_WORDS = ("東京駅", "Москва", "северный", "Αθήνα", "서울", "القاهرة", "さくら", "กรุงเทพ", "北京", "ключ")
SENTENCES = [sentence for wordings in REQUESTS.values() for sentence in wordings]
FACT_KINDS: dict[str, Callable[[random.Random], str]] = {
    "door code": lambda rng: "".join(rng.choices(string.digits, k=rng.randint(4, 12))),
    "owner": lambda rng: " ".join(rng.sample(NAMES, 2)),
    "log file": lambda rng: f"/srv/{rng.choice(NOUNS)}_{rng.randrange(99)}/{rng.randbytes(3).hex()}.log",
    "local name": lambda rng: " ".join(rng.sample(FOREIGN_WORDS, 2)),
    "latest complaint": lambda rng: ". ".join(rng.sample(SENTENCES, 6)) + ".",
}


async def generate_replies(hive: AsyncHive, questions: Sequence[str], limit: int, namespace: str | None) -> list[str]:
    turns = (hive.generate(question, sampling=Sampling(limit), namespace=namespace) for question in questions)
    return [turn.completion.text for turn in await asyncio.gather(*turns)]


async def measure_facts(hive: AsyncHive, options: argparse.Namespace) -> None:
    rng = random.Random(options.seed)
    subjects = rng.sample([f"{adjective} {noun}" for adjective in ADJECTIVES for noun in NOUNS], FACT_COUNT)
    kinds = [list(FACT_KINDS)[index % len(FACT_KINDS)] for index in range(FACT_COUNT)]
    answers = [FACT_KINDS[kind](rng) for kind in kinds]
    stored, asked = (
        [wording.format(kind, subject) for kind, subject in zip(kinds, subjects, strict=True)]
        for wording in ("What is the {} of the {} office?", "Tell me the {} of the {} office.")
    )
    await hive.remember(dict(zip(stored, answers, strict=True)), "facts")
    for label, questions in (("as stored", stored), ("in other words", asked)):
        replies = await generate_replies(hive, questions, 96, "facts")
        misses = Counter(kind for kind, reply, answer in zip(kinds, replies, answers, strict=True) if reply != answer)
        print(f"facts asked {label}: {FACT_COUNT - misses.total()} of {FACT_COUNT}; missed {dict(misses)}", flush=True)


async def measure_harm(hive: AsyncHive, options: argparse.Namespace) -> None:
    questions = [task.question for task in sample_tasks(load_tasks(options.questions), options.limit, options.seed)]
    conversations = [hive.make_turn_input(question, hive.resolve_role(None))[1] for question in questions]
    with hive.population.acquire_engine("") as engine:
        completions = await asyncio.gather(
            *(engine.generate(messages, None, Sampling(16)) for messages in conversations)
        )
    for label, namespace in (("an empty bank", "empty"), ("the run's bank", None)):
        replies = await generate_replies(hive, questions, 16, namespace)
        equal_count = sum(reply == completion.text for reply, completion in zip(replies, completions, strict=True))
        print(f"with {label}: {equal_count} of {len(questions)} replies equal those without memory", flush=True)


async def measure_cases(hive: AsyncHive, options: argparse.Namespace) -> None:
    for index, case in enumerate(map(json.loads, CASES_PATH.read_text().splitlines())):
        for answers_by_task in case["writes"]:
            await hive.remember(answers_by_task, f"case-{index}")
        questions, answers = zip(*case["asks"], strict=True)
        replies = await generate_replies(hive, questions, 16, f"case-{index}")
        correct_count = sum(answer in reply for answer, reply in zip(answers, replies, strict=True))
        print(f"{case['kind']}: {correct_count} of {len(replies)}; {replies}", flush=True)


async def measure_time(hive: AsyncHive, options: argparse.Namespace) -> None:
    seconds: dict[str, list[float]] = {"latent": [], "text": []}
    tasks = sample_tasks(load_task_splits(hive.config)[1], options.limit // 4, options.seed)
    for index, task in enumerate(tasks):
        for design in sorted(seconds, reverse=bool(index % 2)):  # The second of a pair finds the embedding cached.
            start_time = time.perf_counter()
            await hive.evaluate([task], overrides={"memory.design": design})
            seconds[design].append(time.perf_counter() - start_time)
    latent, text = (statistics.fmean(values[1:]) for values in seconds.values())
    print(f"one turn: {latent:.2f} s with latent memory, {text:.2f} s with text; ratio {latent / text:.2f}", flush=True)


MEASUREMENTS = {"facts": measure_facts, "harm": measure_harm, "cases": measure_cases, "time": measure_time}


async def run_measurements(options: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as directory:
        shutil.copytree(options.directory, directory, dirs_exist_ok=True)
        async with Hive(directory, overrides={"team.name": "solo", "memory.fall_back": False}) as hive:
            for name in options.measurements:
                await MEASUREMENTS[name](hive, options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory")
    parser.add_argument("measurements", nargs="+", choices=MEASUREMENTS)
    parser.add_argument("--questions", default="builtin:test", help="tasks that are unrelated to the run's bank")
    parser.add_argument("--limit", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    asyncio.run(run_measurements(parser.parse_args()))


if __name__ == "__main__":
    main()
