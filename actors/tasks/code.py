"""Programming tasks: the whole answer must pass every test, inside the sandbox."""

import asyncio
import json
import re
import secrets
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache, lru_cache
from pathlib import Path
from typing import Literal

from .base import Environment, MissingLibraryError, Outcome, UngradableError, task_id
from .replies import strip_reasoning
from .sandbox import DEFAULT_TIMEOUT_SECONDS, run_in_sandbox
from .sandbox_slots import acquire_slot, count_slots
from .settings import SandboxSettings

REFERENCE_TIMEOUT_SECONDS = 120.0
MAX_ANSWER_CHARACTERS = 1_000_000
MAX_CODE_BLOCKS = 100
_FENCE = re.compile(r"^( {0,8})```[ \t]*+(\w*+)[^\n`]*+\n(.*?)(?:^\1```|```[ \t]*\Z|\Z)", re.MULTILINE | re.DOTALL)
_DEFINITION = re.compile(r"^(?:async def|def|class) ", re.MULTILINE)
_RETURN = re.compile(r"^[ \t]*return\b", re.MULTILINE)
_MISSING_MODULE = re.compile(
    r"No module named '([\w.]+)'|Missing optional dependency '([\w.-]+)'|`Import ([\w.-]+)` failed"
)


@dataclass(frozen=True, slots=True)
class CodeTask:
    question: str
    tests: str
    runner: Literal["check", "unittest", "pytest"]
    """`check` calls the tests' function of that name on the entry point."""
    reference: str | None = None
    entry_point: str = ""
    stub: str = ""
    """Code that the question gives, ending in the entry point's signature. It runs before the answer."""
    limits: SandboxSettings = field(default_factory=SandboxSettings)
    instructions: str = "Reply with complete Python code in one code block."

    @property
    def id(self) -> str:
        return task_id(self.question)

    @property
    def gold(self) -> str | None:
        return self.reference and f"```python\n{self.reference.strip()}\n```"

    def start(self) -> Environment:
        return self  # A single-turn task has no state.

    async def step(self, action: str) -> Outcome:
        """Raises UngradableError, whatever the answer, if the tests or the reference solution cannot run here."""
        cancel_event = threading.Event()
        try:
            loop = asyncio.get_running_loop()
            failure = await loop.run_in_executor(
                _get_grader_pool(self.limits.concurrency), _grade_in_slot, self, action, cancel_event
            )
        finally:
            cancel_event.set()
        if failure is None:
            return Outcome("All tests passed.", reward=1.0, success=True)
        return Outcome(f"The tests failed: {failure}")


@cache
def _get_grader_pool(concurrency: int | None) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(count_slots(concurrency), thread_name_prefix="sandbox")


def _grade_in_slot(task: CodeTask, reply: str, cancel_event: threading.Event) -> str | None:
    with acquire_slot(task.limits.concurrency, cancel_event):
        return _grade_reply(task, reply, cancel_event)


def _grade_reply(task: CodeTask, reply: str, cancel_event: threading.Event) -> str | None:
    """Returns the failure reason, or None if the reply passes."""
    timeout = task.limits.seconds or DEFAULT_TIMEOUT_SECONDS
    # Check the reference for every reply: excluding a task only after a failed reply would inflate the score.
    if task.reference:
        failure, reference_seconds = _run_reference(task)
        if failure is not None:
            if module_match := _MISSING_MODULE.search(failure):
                raise _make_missing_library_error(next(filter(None, module_match.groups())))
            raise UngradableError(f"The task's reference solution fails here: {failure}")
        timeout = task.limits.seconds or max(timeout, 4 * reference_seconds)
    if len(reply) > MAX_ANSWER_CHARACTERS:
        return f"the answer is longer than {MAX_ANSWER_CHARACTERS:,} characters"
    return _run_tests(task, _extract_programs(task, reply), timeout, cancel_event)


@lru_cache(maxsize=16_384)
def _run_reference(task: CodeTask) -> tuple[str | None, float]:
    start_time = time.monotonic()
    failure = _run_tests(task, [[task.reference or ""]], task.limits.seconds or REFERENCE_TIMEOUT_SECONDS, None)
    return failure, time.monotonic() - start_time


def _make_missing_library_error(names: str) -> MissingLibraryError:
    return MissingLibraryError(f"The task needs a library that is not installed: {names}. Install it with pip.")


def _run_tests(
    task: CodeTask, programs: list[list[str]], timeout: float, cancel_event: threading.Event | None
) -> str | None:
    secret = secrets.token_hex(16)
    job = {
        "secret": secret,
        "programs": programs,
        "preamble": task.stub and f"{task.stub}\n{_get_body_indent(task.stub)}pass\n",
        "entry_point": task.entry_point,
        "tests": task.tests,
        "runner": task.runner,
    }
    harness = Path(__file__).with_name("harness.py").read_text(encoding="utf-8")
    result = run_in_sandbox(
        harness, json.dumps(job).encode(), task.limits.model_copy(update={"seconds": timeout}), cancel_event
    )
    if result.stop_reason:
        return result.stop_reason
    verdict, _, detail = result.stdout.decode(errors="replace").partition(f"\n{secret} ")[2].partition(" ")
    if verdict == "missing":
        raise _make_missing_library_error(detail)
    if verdict == "broken":
        raise UngradableError(f"The task's tests or stub are not valid Python: {detail}")
    if verdict == "passed":
        return None
    return detail if verdict else "it exited before the tests had finished"


def _get_body_indent(stub: str) -> str:
    """The indentation of the stub's docstring, or four spaces if it has none."""
    docstring = re.search(r"^([ \t]+)[rR]?(?:\"\"\"|''')", stub.rpartition("def ")[2], re.MULTILINE)
    return docstring[1] if docstring else "    "


def _extract_programs(task: CodeTask, reply: str) -> list[list[str]]:
    """Candidate programs in a reply, most likely first. The sandbox runs the first that is valid Python.

    A program is a list of blocks. Only the last must run: an earlier one may be a helper or a failing draft.
    """
    reply = reply.replace("\r\n", "\n")
    answer = strip_reasoning(reply)
    # A reply that continues an open code block has only its closing fence.
    candidates = [[reply], [answer], _find_code_blocks(answer), [answer.partition("```")[0]]]
    if _DEFINITION.search(candidates[-1][0]) and not any(map(_DEFINITION.search, candidates[2])):
        del candidates[2]
    programs, name = [], re.escape(task.entry_point)
    for blocks in candidates:
        if not blocks or not (code := blocks[-1]).strip():
            continue
        if not task.stub or re.search(rf"^(?:async def |def |class )?{name}\b *[(:=]", "\n".join(blocks), re.MULTILINE):
            programs.append(blocks)
        else:  # Only the function's body, which may have lost the indent of one line or of all.
            indent = _get_body_indent(task.stub)
            bodies = [code] if code.lstrip("\n")[0].isspace() else [textwrap.indent(code, indent), indent + code]
            programs += [[f"{task.stub}\n{body}"] for body in bodies]
    return programs


def _find_code_blocks(reply: str) -> list[str]:
    fences = _FENCE.findall(reply)
    python_fences = [fence for fence in fences if fence[1].lower().startswith("py")] or [
        fence_match for fence_match in fences if not fence_match[1]
    ]
    blocks = [re.sub(rf"(?m)^{indent}", "", code) for indent, _, code in python_fences]
    # Blocks after the last definition are usage examples, which often cannot run.
    definition_indices = [index for index, block in enumerate(blocks) if _DEFINITION.search(block)]
    body_indices = [index for index, block in enumerate(blocks) if _RETURN.search(block)]
    return blocks[: 1 + max(definition_indices or body_indices, default=0)][-MAX_CODE_BLOCKS:]
