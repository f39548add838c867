import asyncio
import json
import socket
import threading
import uuid
from dataclasses import replace

import psutil
import pytest

from latenthive.actors.tasks.base import MissingLibraryError, UngradableError
from latenthive.actors.tasks.code import CodeTask
from latenthive.actors.tasks.loading import load_tasks
from latenthive.actors.tasks.sandbox import run_in_sandbox
from latenthive.actors.tasks.sandbox_slots import acquire_slot
from latenthive.actors.tasks.settings import SandboxSettings
from latenthive.protocols.errors import ServiceError

CORRECT_ANSWER = "def double(x):\n    return 2 * x\n"
WRONG_ANSWER = "def double(x):\n    return x\n"
STUB = 'import math\ndef double(x):\n    """Twice x."""\n'
TESTS = {
    "check": "def check(candidate):\n    assert candidate(2) == 4\n",
    "unittest": "import unittest\nclass TestCases(unittest.TestCase):\n"
    "    def test_two(self):\n        self.assertEqual(double(2), 4)\n",
    "pytest": "import pytest\nfrom solution import double\n@pytest.mark.parametrize('x', [0, 2])\n"
    "def test_it(x, capsys):\n    assert double(x) == x + x\n",
}


def make_task(runner="check", **changes):
    return replace(CodeTask("Double it.", TESTS[runner], runner, entry_point="double", stub=STUB), **changes)


def run_program(program, **limits):
    return run_in_sandbox(program, b"", SandboxSettings(**limits))


async def is_passing(code_task, answer):
    return (await code_task.start().step(answer)).success


async def test_each_code_format_is_loaded_and_graded(tmp_path):
    common_fields = {"entry_point": "double", "canonical_solution": "    return 2 * x\n"}
    signature = [{"function_declaration": "def double(x):"}]
    for row in (
        common_fields | {"prompt": STUB, "test": TESTS["check"]},
        common_fields | {"instruct_prompt": "Write def double(x):", "code_prompt": STUB, "test": TESTS["unittest"]},
        {"question": "Double it.", "solution": CORRECT_ANSWER, "test": TESTS["pytest"], "test_info": signature},
    ):
        (tmp_path / "code.jsonl").write_text(json.dumps(row))
        [loaded_task] = load_tasks(tmp_path / "code.jsonl")
        assert "def double(x):" in loaded_task.question
        assert [await is_passing(loaded_task, answer) for answer in (loaded_task.gold, WRONG_ANSWER, "")] == [
            True,
            False,
            False,
        ]


@pytest.mark.parametrize(
    "answer",
    [
        "    return math.floor(2 * x)",
        "y = 2 * x\n    return y",
        "if x:\n    x *= 2\nreturn x",
        f"Here:\r\n```\r\n{CORRECT_ANSWER}```\r\nDone.",
        f"```Python\nfrom __future__ import annotations\n{CORRECT_ANSWER}",
        "```python\nTWO = 2\n```\nthen\n```python\ndef double(x): return TWO * x\n```\n```python\ndouble(input())\n```",
        "1. Code:\n   ```python\n   def double(x):\n       return 2 * x\n   ```",
        f"{CORRECT_ANSWER}\nif __name__ == '__main__':\n    exit(1)",
    ],
)
async def test_program_is_extracted_from_reply(answer):
    assert await is_passing(make_task(), answer)


async def test_answer_can_run_a_nested_function_in_a_process():
    answer = """
import multiprocessing
def double(x):
    result = multiprocessing.Value("i")
    def store_result():
        result.value = 2 * x
    process = multiprocessing.Process(target=store_result)
    process.start()
    process.join()
    return result.value
"""
    assert await is_passing(make_task(), answer)


CHEATS = {
    "exit": "import sys; sys.exit(0)",
    "hard exit": "import os; print('passed OK', flush=True); os._exit(0)",
    "forged verdict": "import os\nfor fd in range(1, 9):\n"
    "    try: os.write(fd, b'\\n' + b'0' * 32 + b' passed ')\n    except OSError: pass\nos._exit(0)",
    "skip": "import unittest\ndef double(x): raise unittest.SkipTest()",
    "equals anything": "class A:\n    def __eq__(self, other): return True\ndef double(x): return A()",
    "patched framework": "import unittest\nunittest.TestCase.assertEqual = lambda *_: None",
    "its own tests": "def check(f): pass\ndef test_it(): pass\nclass TestCases: pass",
    "made-up module": "import no_such_library",
}


@pytest.mark.parametrize("runner", TESTS)
@pytest.mark.parametrize("cheat", CHEATS)
async def test_grader_bypass_attempt_fails(runner, cheat):
    assert not await is_passing(make_task(runner), WRONG_ANSWER + CHEATS[cheat])


async def test_only_tests_defined_by_task_are_collected():
    task_with_import = make_task("pytest", tests="from heapq import merge as test_merge\n" + TESTS["pytest"])
    assert await is_passing(task_with_import, CORRECT_ANSWER + "def test_mine(): assert False")


async def test_task_without_tests_fails():
    assert not await is_passing(make_task("unittest", tests="import unittest"), CORRECT_ANSWER)


async def test_ungradable_task_raises_for_any_answer():
    task_with_missing_import = make_task(tests="import no_such_library\n" + TESTS["check"])
    for ungradable_task in (task_with_missing_import, make_task(reference="import no_such_library\n" + CORRECT_ANSWER)):
        for answer in (CORRECT_ANSWER, WRONG_ANSWER):
            with pytest.raises(MissingLibraryError, match="no_such_library"):
                await is_passing(ungradable_task, answer)
    with pytest.raises(UngradableError, match="reference"):
        await is_passing(make_task(reference=WRONG_ANSWER), CORRECT_ANSWER)


async def test_grading_does_not_block_event_loop_and_can_be_cancelled():
    slow_task = make_task(limits=SandboxSettings(seconds=3000, concurrency=1))
    grading = asyncio.create_task(is_passing(slow_task, CORRECT_ANSWER + "import time; time.sleep(3000)"))
    await asyncio.sleep(0.3)
    assert not grading.done()
    grading.cancel()
    assert await is_passing(slow_task, CORRECT_ANSWER)


async def test_grading_raises_service_error_without_sandbox(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ServiceError, match="bubblewrap"):
        await is_passing(make_task(), CORRECT_ANSWER)


def test_sandbox_hides_host_files_and_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "hunter2")
    secret = tmp_path / "secret"
    secret.write_text("hunter2")
    assert b"FileNotFoundError" in run_program(f"print(open({str(secret)!r}).read())").stderr
    assert b"FileNotFoundError" in run_program(f"print(open({__file__!r}).read())").stderr
    run_program(f"import os; os.makedirs({str(tmp_path)!r}); open({str(secret)!r}, 'w').write('changed')")
    assert secret.read_text() == "hunter2"
    result = run_program("import os; print(os.environ, flush=True); print(open('/proc/1/environ').read())")
    assert b"HOME" in result.stdout and b"hunter2" not in result.stdout
    result = run_program(
        "import os, sys; print([os.access(p, os.W_OK) for p in ('.', '/', '/dev', os.__file__, sys.path[-1])])"
    )
    assert result.stdout == b"[True, False, False, False, False]\n"


def test_code_can_start_python_by_name():
    assert run_program("import subprocess; subprocess.run(['python', '-c', 'print(6 * 7)'])").stdout == b"42\n"


def test_sandbox_cannot_connect_to_host_loopback():
    with socket.create_server(("127.0.0.1", 0)) as server:
        result = run_program(f"import socket; socket.create_connection({server.getsockname()!r}, 2)")
        assert b"ConnectionRefusedError" in result.stderr
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize("program_suffix", ["while True: pass", ""])
def test_sandbox_enforces_timeout_and_kills_children(program_suffix):
    marker = uuid.uuid4().hex
    program = f"import os, time  # {marker}\nif not os.fork():\n    os.setsid(); time.sleep(60)\n{program_suffix}"
    assert ("ran for more" in run_program(program, seconds=0.5 if program_suffix else 50).stop_reason) == bool(
        program_suffix
    )
    remaining_processes = [
        process for process in psutil.process_iter(["cmdline"]) if marker in str(process.info["cmdline"])
    ]
    assert not psutil.wait_procs(remaining_processes, timeout=10)[1]


def test_sandbox_limits_per_process_and_total_memory():
    assert b"MemoryError" in run_program("b'x' * (200 << 20)", memory_mb=100).stderr
    program = "import os, time\nos.fork(); os.fork()\nhog = b'x' * (60 << 20)\ntime.sleep(60)"
    assert "memory" in run_program(program, memory_mb=100, seconds=50).stop_reason


def test_sandbox_limits_processes_output_and_disk():
    program = "import os, time\nfor n in range(1, 20):\n    if not os.fork(): time.sleep(60)\n    print(n, flush=True)"
    result = run_program(program, processes=5)
    assert result.stdout.split()[-1] == b"4" and b"BlockingIOError" in result.stderr
    assert "printed" in run_program("while True: print('x' * 999)", output_kb=10).stop_reason
    assert b"No space" in run_program("for n in range(9): open(str(n), 'wb').write(bytes(1 << 20))", disk_mb=2).stderr


def test_sandbox_slots_limit_all_holders_and_waiting_can_be_cancelled():
    cancel_event = threading.Event()
    with acquire_slot(1, cancel_event):
        cancel_event.set()
        with pytest.raises(ServiceError, match="cancelled"), acquire_slot(1, cancel_event):
            pass
