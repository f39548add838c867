"""Runs one answer against its tests. This file's text is the program that the sandbox runs; nothing imports it.

It reads a job from standard input, and finally writes the job's secret and a verdict. An answer that exits early
or prints its own verdict lacks the secret.
"""

import ast
import contextlib
import importlib.util
import json
import multiprocessing
import os
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

Namespace = dict[str, Any]
_BUILTIN_TYPES = (bool, int, float, str, bytes, list, tuple, dict, set, type(None))


class TestsFailedError(Exception):
    pass


def describe_error(error: BaseException) -> str:
    return str(error) if isinstance(error, TestsFailedError) else f"{type(error).__name__}: {error}"


def find_imported_modules(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Import):
        yield from (alias.name.partition(".")[0] for alias in node.names)
    elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
        yield node.module.partition(".")[0]
    elif not isinstance(node, ast.Try):  # An import under `try` is optional.
        for child in ast.iter_child_nodes(node):
            yield from find_imported_modules(child)


def check_operand(value: Any) -> Any:
    """Rejects an object that compares equal to any object, since it would pass most tests."""
    equals_anything = False
    if type(value) not in _BUILTIN_TYPES:
        with contextlib.suppress(Exception):
            equals_anything = (value == object()) is True
    if equals_anything:
        raise TestsFailedError("the answer returned an object that equals anything")
    return value


def guard_comparisons(tests: ast.Module) -> ast.Module:
    def wrap_operand(node: ast.expr) -> ast.expr:
        is_wildcard = getattr(node, "id", None) == "ANY" or getattr(node, "attr", None) == "ANY"
        if is_wildcard or isinstance(node, ast.Starred | ast.Constant):
            return node
        return ast.copy_location(ast.Call(ast.Name("__check_operand__", ast.Load()), [node], []), node)

    for node in list(ast.walk(tests)):
        if isinstance(node, ast.Compare):
            node.left, *node.comparators = map(wrap_operand, [node.left, *node.comparators])
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", "") in ("assertEqual", "assertAlmostEqual"):
            node.args = list(map(wrap_operand, node.args))
    return ast.fix_missing_locations(tests)


def compile_block(blocks: list[str], index: int) -> types.CodeType:
    """Compiles `blocks[index]` with the line numbers that it has in solution.py."""
    line_offset = sum(block.count("\n") + 1 for block in blocks[:index])
    return compile("\n" * line_offset + blocks[index], "/tmp/work/solution.py", "exec")


def load_answer(job: Namespace) -> Namespace:
    """Runs the first candidate program that is valid Python, as the module `solution`."""
    for blocks in job["programs"]:
        with contextlib.suppress(SyntaxError, ValueError):
            code = compile_block(blocks, len(blocks) - 1)
            break
    else:
        raise TestsFailedError("the answer is empty or is not valid Python")
    with open(code.co_filename, "w") as file:
        file.write("\n".join(blocks))
    module = sys.modules["solution"] = types.ModuleType("solution")
    module.__file__ = code.co_filename
    namespace = vars(module)
    exec(job["preamble"], namespace)
    namespace.pop(job["entry_point"], None)
    for index in range(len(blocks) - 1):
        with contextlib.suppress(BaseException):  # It may be a draft.
            exec(compile_block(blocks, index), namespace)
    exec(code, namespace)
    return namespace


def load_tests(tests: ast.Module, namespace: Namespace) -> None:
    namespace["__check_operand__"] = check_operand
    exec(compile(tests, "<tests>", "exec"), namespace)


def find_defined_names(tests: ast.Module) -> set[str]:
    nodes = list(ast.walk(tests))
    assigned_names = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    definitions = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
    return assigned_names | {node.name for node in nodes if isinstance(node, definitions)}


@contextlib.contextmanager
def forbid_patching(*owners: Any) -> Iterator[None]:
    """Fails an answer that replaces part of the test framework."""
    original_attributes = [
        (owner, name, value) for owner in owners for name, value in vars(owner).items() if name[0] != "_"
    ]
    yield
    if any(vars(owner).get(name) is not value for owner, name, value in original_attributes):
        raise TestsFailedError("the answer altered the test framework")


def run_check(job: Namespace, tests: ast.Module) -> None:
    namespace = load_answer(job)
    load_tests(tests, namespace)
    namespace["check"](namespace[job["entry_point"]])


def run_unittest(job: Namespace, tests: ast.Module) -> None:
    import unittest

    with forbid_patching(unittest, unittest.TestCase, unittest.TestSuite, unittest.TestResult, unittest.TestLoader):
        namespace = load_answer(job)
        load_tests(tests, namespace)
        suite, result = unittest.TestSuite(), unittest.TestResult()
        for name in sorted(find_defined_names(tests)):
            if isinstance(case := namespace.get(name), type) and issubclass(case, unittest.TestCase):
                suite.addTests(unittest.TestLoader().loadTestsFromTestCase(case))
        expected_count, result.failfast = suite.countTestCases(), True
        suite.run(result)
    for _, trace in (*result.errors, *result.failures):
        # The exception is the first unindented line after the last frame.
        lines = trace.rpartition('\n  File "')[2].splitlines()[1:]
        raise TestsFailedError(" ".join(line for line in lines if not line.startswith(" ")))
    require_all_ran(job, expected_count, result.testsRun - len(result.skipped), len(result.skipped))


def run_pytest(job: Namespace, tests: ast.Module) -> None:
    import unittest

    import pytest

    errors: list[str] = []
    names, collected_items, outcomes = find_defined_names(tests), [], []

    class TestModule(pytest.Module):
        def _getobj(self) -> types.ModuleType:
            # Some tests import the solution; others expect to have been pasted below it.
            module = sys.modules["test_solution"] = types.ModuleType("test_solution")
            vars(module).update({name: value for name, value in answer.items() if not name.startswith("pytest")})
            module.__name__ = "test_solution"
            load_tests(tests, vars(module))
            return module

    class Recorder:
        def pytest_pycollect_makemodule(self, module_path: Any, parent: Any) -> Any:
            return TestModule.from_parent(parent, path=module_path)

        def pytest_pycollect_makeitem(self, name: str) -> list[Any] | None:
            return None if name in names else []  # Neither the answer's own tests nor imported names count.

        def pytest_collection_modifyitems(self, items: list[Any]) -> None:
            collected_items.extend(items)

        def pytest_exception_interact(self, call: Any) -> None:
            errors.append(describe_error(call.excinfo.value))

        def pytest_runtest_logreport(self, report: Any) -> None:
            if report.when == "call" or report.skipped:
                outcomes.append(report.outcome)

    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    options = "-x -q --tb=no --assert=plain --capture=sys --noconftest -c /dev/null -p no:cacheprovider --rootdir=/tmp"
    with forbid_patching(pytest, pytest.Function, pytest.TestReport, unittest.TestCase):
        answer = load_answer(job)
        with open("/tmp/test_solution.py", "w"):
            pass  # pytest requires a file, but the tests stay in memory, where the answer cannot open them.
        pytest.main([*options.split(), "/tmp/test_solution.py"], plugins=[Recorder()])
    if errors:
        raise TestsFailedError(errors[0])
    require_all_ran(job, len(collected_items), outcomes.count("passed"), outcomes.count("skipped"))


def require_all_ran(job: Namespace, expected_count: int, passed_count: int, skipped_count: int) -> None:
    # Tests may skip themselves; an answer may not skip them.
    may_skip = "skip" in job["tests"].lower() or "xfail" in job["tests"]
    if not passed_count or passed_count + skipped_count * may_skip != expected_count:
        raise TestsFailedError(f"{passed_count} of {expected_count} tests ran and passed")


RUNNERS: dict[str, Callable[[Namespace, ast.Module], None]] = {
    "check": run_check,
    "unittest": run_unittest,
    "pytest": run_pytest,
}


def grade_job(job: Namespace) -> tuple[str, str]:
    # Detect a defective task before the answer runs, so that an answer cannot fake that verdict.
    try:
        tests, preamble = ast.parse(job["tests"]), ast.parse(job["preamble"])
    except (SyntaxError, ValueError) as error:
        return "broken", describe_error(error)
    required_modules = {*find_imported_modules(tests), *find_imported_modules(preamble), job["runner"]} - {
        "solution",
        "check",
        "__main__",
    }
    if missing_modules := sorted(name for name in required_modules if importlib.util.find_spec(name) is None):
        return "missing", ", ".join(missing_modules)
    try:
        RUNNERS[job["runner"]](job, guard_comparisons(tests))
    except BaseException as error:
        return "failed", describe_error(error)
    return "passed", ""


def main() -> None:
    job = json.load(sys.stdin)
    secret, report_fd, pid = job.pop("secret"), os.dup(1), os.getpid()
    os.dup2(2, 1)
    write, exit_process, getpid = os.write, os._exit, os.getpid  # Bound now, as the answer may replace them.
    # The default, forkserver, pickles a process's target, which fails for an answer's nested functions.
    multiprocessing.set_start_method("fork")
    verdict, detail = grade_job(job)
    if getpid() == pid:
        write(report_fd, f"\n{secret} {verdict} {detail[:300]}".encode(errors="replace"))
    exit_process(0)


if __name__ == "__main__":
    main()
