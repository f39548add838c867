"""Finds PDDL problems and their domains on disk, and reads them with the `pddl` library."""

import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pddl.logic.base import And, Not, Or
from pddl.logic.functions import EqualTo as NumberIs
from pddl.logic.functions import Increase
from pddl.logic.predicates import EqualTo, Predicate
from pddl.logic.terms import Variable
from pddl.parser.domain import DomainParser
from pddl.parser.problem import ProblemParser

from ...memory_hierarchy.io.tables import read_text
from ...protocols.errors import InputError
from .planning import DEFAULT_MAX_STEPS, Literal, Operator, PlanningTask
from .settings import TaskSettings

MAX_BYTES = 4 << 20
_DEFINES = re.compile(r"\(\s*define\s*\(\s*(domain|problem)\s+([^\s()]+)\s*\)(?:\s*\(\s*:domain\s+([^\s()]+))?")


@dataclass(frozen=True, slots=True)
class _PddlFile:
    path: Path
    text: str
    is_domain: bool
    domain: str
    """The name of the domain that it defines or uses."""


def load_pddl(source: str, settings: TaskSettings) -> list[PlanningTask]:
    """`source` is a problem file, a domain file or a directory. Problems are sorted by file name."""
    path = Path(source).expanduser().absolute()
    if not path.exists():
        raise InputError(f"{source} does not exist. Check the path.")
    source_files = _read_directory(path) if path.is_dir() else [_read_file(path)]
    problems_by_domain: dict[_PddlFile, list[_PddlFile]] = {}
    if problems := [file for file in source_files if not file.is_domain]:
        domains = [file for file in _read_directory(problems[0].path.parent) if file.is_domain]
        for problem in problems:
            problems_by_domain.setdefault(_find_domain(problem, domains), []).append(problem)
    else:
        problems_by_domain = {domain: _find_problems(domain) for domain in source_files}
    if not any(problems_by_domain.values()):
        raise InputError(
            f"{source} has no PDDL problems. Put them next to the domain file, or in a directory with its name."
        )
    parser = ProblemParser()
    tasks = {}
    for domain_file, problems in problems_by_domain.items():
        domain = _parse_file(DomainParser(), domain_file)
        operators = _build_operators(domain, domain_file.path)
        for file in problems:
            tasks[file.path] = _build_task(domain, operators, _parse_file(parser, file), file.path, settings)
    return [tasks[path] for path in sorted(tasks)]


def _read_file(path: Path) -> _PddlFile:
    text = re.sub(r";.*", "", read_text(path, MAX_BYTES).lower())  # PDDL ignores case; the library does not.
    define_match = _DEFINES.search(text)
    if define_match is None:
        raise InputError(f"{path} is not PDDL: it has no (define (domain ...)) or (define (problem ...)).")
    return _PddlFile(path, text, define_match[1] == "domain", define_match[3] or define_match[2])


def _read_directory(directory: Path) -> list[_PddlFile]:
    return [_read_file(path) for path in sorted(directory.glob("[!.]*.[pP][dD][dD][lL]"))]


def _find_problems(domain: _PddlFile) -> list[_PddlFile]:
    for directory in (domain.path.with_suffix(""), domain.path.parent):
        if problems := [
            file for file in _read_directory(directory) if not file.is_domain and file.domain == domain.domain
        ]:
            return problems
    return []


def _find_domain(problem: _PddlFile, sibling_domains: list[_PddlFile]) -> _PddlFile:
    candidates = [file for file in sibling_domains if file.domain == problem.domain]
    if not candidates:
        parent_files = _read_directory(problem.path.parent.parent)
        candidates = [file for file in parent_files if file.is_domain and file.domain == problem.domain]
    if len(candidates) > 1:
        # Competitions pair p01.pddl with p01-domain.pddl or domain_p01.pddl.
        problem_names = (problem.path.stem, problem.path.parent.name)
        candidates = [
            file for file in candidates if file.path.stem.replace("domain", "").strip("-_") in problem_names
        ] or candidates
    if len(candidates) != 1:
        raise InputError(
            f"{problem.path} needs one file that defines the domain {problem.domain!r}, in its directory or the "
            f"parent directory, but there are {len(candidates)}."
        )
    return candidates[0]


def _parse_file(parser: DomainParser | ProblemParser, file: _PddlFile) -> Any:
    traceback_limit = getattr(sys, "tracebacklimit", None)
    try:
        return parser(_declare_requirements(file.text) if file.is_domain else file.text)
    except Exception as error:  # The library raises lark's errors, its own, and built-in ones.
        cause = str(error).strip().partition("\n")[0][:300]
        raise InputError(f"Cannot read {file.path} as PDDL: {cause}") from None
    finally:
        sys.tracebacklimit = traceback_limit  # pyright: ignore[reportAttributeAccessIssue]  # A failed parse leaves it at 0.


def _declare_requirements(text: str) -> str:
    """Adds :typing and :equality. The library requires them, but planners do not, so many domains omit them."""
    if ":requirements" not in text:
        text = _DEFINES.sub(r"\g<0> (:requirements :strips)", text, count=1)
    return text.replace(":requirements", ":requirements :typing :equality", 1)


def _extract_literals(formula: Any, path: Path) -> Iterator[Literal]:
    def format_term(term: Any) -> str:
        return f"?{term.name}" if isinstance(term, Variable) else str(term.name)

    atom = formula.argument if isinstance(formula, Not) else formula
    if isinstance(atom, Predicate):
        yield Literal((str(atom.name), *map(format_term, atom.terms)), atom is formula)
    elif isinstance(atom, EqualTo):
        yield Literal(("=", format_term(atom.left), format_term(atom.right)), atom is formula)
    elif isinstance(formula, And):
        for operand in formula.operands:
            yield from _extract_literals(operand, path)
    elif formula is None or (isinstance(formula, Or) and not formula.operands):
        return  # The library's two representations of ().
    elif not isinstance(formula, Increase):
        raise InputError(f"{path} goes beyond STRIPS with {str(formula)[:100]}. Use only and, not and =.")


def _build_operators(domain: Any, path: Path) -> dict[str, Operator]:
    if domain.derived_predicates:
        raise InputError(f"{path} goes beyond STRIPS with derived predicates. Remove them.")
    return {
        str(action.name): Operator(
            str(action.name),
            {f"?{term.name}": tuple(sorted(map(str, term.type_tags))) or ("object",) for term in action.parameters},
            tuple(_extract_literals(action.precondition, path)),
            tuple(_extract_literals(action.effect, path)),
        )
        for action in sorted(domain.actions, key=lambda action: str(action.name))
    }


def _build_task(
    domain: Any, operators: dict[str, Operator], problem: Any, path: Path, settings: TaskSettings
) -> PlanningTask:
    objects = {}
    for term in sorted((*domain.constants, *problem.objects), key=lambda term: str(term.name)):
        types, type_name = [], term.type_tag
        if type_name not in (None, "object", *domain.types, *domain.types.values()):
            raise InputError(f"{path}: {term.name} has the type {type_name}, which the domain does not declare.")
        while type_name not in (None, "object"):
            types.append(str(type_name))
            type_name = domain.types.get(type_name)
        objects[str(term.name)] = (*types, "object")
    # Numeric fluents can only accumulate plan cost here, because numeric conditions are rejected.
    initial_literals = [
        literal for fact in problem.init if not isinstance(fact, NumberIs) for literal in _extract_literals(fact, path)
    ]
    goal = tuple(_extract_literals(problem.goal, path))
    if not goal:
        raise InputError(f"{path} has an empty goal.")
    signatures = {("=", 2), *((str(predicate.name), predicate.arity) for predicate in domain.predicates)}
    for literal in (*initial_literals, *goal):
        name, *arguments = literal.fact
        if (name, len(arguments)) not in signatures or any(argument not in objects for argument in arguments):
            raise InputError(f"{path}: {literal} uses a predicate or an object that is not declared.")
    facts = frozenset(literal.fact for literal in initial_literals if literal.positive)
    # DEFAULT_MAX_STEPS is too low for any plan that moves twelve balls in gripper.
    max_steps = settings.max_steps or max(DEFAULT_MAX_STEPS, 10 * len(goal))
    return PlanningTask(path.stem, operators, objects, facts, goal, max_steps)
