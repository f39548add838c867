"""STRIPS planning problems, with one action per turn."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice

from .base import Environment, Outcome, task_id

DEFAULT_MAX_STEPS = 30
MAX_LISTED_ACTIONS = 50
_SEARCH_BUDGET = 100_000  # Bindings tried for one operator while listing, as their number can be exponential.

Fact = tuple[str, ...]
"""A predicate and its arguments. In an operator, an argument that starts with ? is a parameter."""


@dataclass(frozen=True, slots=True)
class Literal:
    fact: Fact
    positive: bool = True

    def bind_parameters(self, binding: Mapping[str, str]) -> Fact:
        return tuple(binding.get(word, word) for word in self.fact)

    def is_satisfied(self, state: set[Fact], binding: Mapping[str, str]) -> bool:
        fact = self.bind_parameters(binding)
        return (fact[1] == fact[2] if fact[0] == "=" else fact in state) == self.positive

    def __str__(self) -> str:
        return _format_facts([self.fact]) if self.positive else f"(not {_format_facts([self.fact])})"


@dataclass(frozen=True, slots=True)
class Operator:
    name: str
    parameters: Mapping[str, tuple[str, ...]]
    """In order, each with the types that it accepts."""
    preconditions: tuple[Literal, ...]
    effects: tuple[Literal, ...]

    def __str__(self) -> str:
        words = (_format_typed_name(name, "|".join(types)) for name, types in self.parameters.items())
        preconditions, effects = (" ".join(map(str, part)) or "nothing" for part in (self.preconditions, self.effects))
        return f"{_format_facts([(self.name, *words)])} needs {preconditions}; gives {effects}"


def _format_facts(facts: Iterable[Fact]) -> str:
    return " ".join(f"({' '.join(fact)})" for fact in facts)


def _format_typed_name(name: str, type_name: str) -> str:
    return name if type_name == "object" else f"{name}:{type_name}"


@dataclass(frozen=True, slots=True)
class PlanningTask:
    name: str
    operators: Mapping[str, Operator]
    objects: Mapping[str, tuple[str, ...]]
    """Each with its type, then that type's ancestors up to `object`."""
    initial_state: frozenset[Fact]
    goal: tuple[Literal, ...]
    max_steps: int = DEFAULT_MAX_STEPS
    gold: str | None = None

    @property
    def id(self) -> str:
        return task_id(self.question)

    @property
    def question(self) -> str:
        # The goal comes first because the embedder reads only the start of a long text.
        objects = " ".join(_format_typed_name(name, types[0]) for name, types in self.objects.items())
        return (
            f"Goal: {' '.join(map(str, self.goal))}\nObjects: {objects}\n"
            f"State: {_format_facts(sorted(self.initial_state))}"
        )

    @property
    def instructions(self) -> str:
        reply_format = (
            'Reply with one action, as (name object ...). "actions" lists the valid ones; "look" shows the state.'
        )
        return "\n".join([reply_format, *map(str, self.operators.values())])

    def start(self) -> Environment:
        return _PlanningEnvironment(self)


class _PlanningEnvironment:
    def __init__(self, task: PlanningTask) -> None:
        self._task = task
        self._state = set(task.initial_state)
        self._step_count = 0
        # Initially satisfied goals earn no reward before a valid action, unless all goals are satisfied.
        self._progress = float(self._compute_goal_fraction() == 1)

    async def step(self, action: str) -> Outcome:
        self._step_count += 1
        observation = self._apply_action(action.lower())
        success = self._progress == 1
        return Outcome(observation, success or self._step_count >= self._task.max_steps, self._progress, success)

    def _compute_goal_fraction(self) -> float:
        return sum(goal.is_satisfied(self._state, {}) for goal in self._task.goal) / len(self._task.goal)

    def _apply_action(self, reply: str) -> str:
        call = self._find_call(reply)
        if call is None:
            if re.search(r"\bactions\b", reply):
                return (
                    f"Valid actions: {_format_facts(islice(self._list_valid_actions(), MAX_LISTED_ACTIONS)) or 'none'}"
                )
            if re.search(r"\blook\b", reply):
                return f"State: {_format_facts(sorted(self._state))}"
            return "That is not an action. Reply with one, as (name object ...)."
        operator, arguments = self._task.operators[call[0]], call[1:]
        if len(arguments) != len(operator.parameters):
            return f"Invalid: {operator.name} takes {len(operator.parameters)} objects."
        for argument, types in zip(arguments, operator.parameters.values(), strict=True):
            if not self._has_type(argument, types):
                return f"Invalid: there is no {' or '.join(types)} called {argument[:50]}."
        binding = dict(zip(operator.parameters, arguments, strict=True))
        for precondition in operator.preconditions:
            if not precondition.is_satisfied(self._state, binding):
                unmet_precondition = Literal(precondition.bind_parameters(binding), precondition.positive)
                return f"Invalid: {_format_facts([call])} needs {unmet_precondition}."
        added_facts = {effect.bind_parameters(binding) for effect in operator.effects if effect.positive}
        # Deletions come first, so a fact that is both deleted and added stays true.
        deleted_facts = {
            effect.bind_parameters(binding) for effect in operator.effects if not effect.positive
        } - added_facts
        self._state = (self._state - deleted_facts) | added_facts
        self._progress = max(self._progress, self._compute_goal_fraction())
        return (
            f"Now true: {_format_facts(sorted(added_facts)) or 'nothing new'}. "
            f"Now false: {_format_facts(sorted(deleted_facts)) or 'nothing'}."
        )

    def _find_call(self, reply: str) -> Fact | None:
        """The first action in brackets, or else a line that has an operator's name and then objects among its words."""
        operators = self._task.operators
        for bracket_content in re.findall(r"\(([^()]*)\)", reply):
            if (words := re.findall(r"[\w-]+", bracket_content)) and words[0] in operators:
                return tuple(words)
        for line in reply.splitlines():
            words = re.findall(r"[\w-]+", line)
            for index, word in enumerate(words):
                if word in operators:
                    return word, *(name for name in words[index + 1 :] if name in self._task.objects)
        return None

    def _has_type(self, name: str, types: tuple[str, ...]) -> bool:
        return any(type_name in types for type_name in self._task.objects.get(name, ()))

    def _list_valid_actions(self) -> Iterator[Fact]:
        for operator in self._task.operators.values():
            for binding in islice(self._enumerate_bindings(operator, {}), _SEARCH_BUDGET):
                if binding is not None:
                    yield operator.name, *binding.values()

    def _enumerate_bindings(self, operator: Operator, binding: dict[str, str]) -> Iterator[dict[str, str] | None]:
        """Binds one parameter at a time. Yields None per partial or rejected binding, so callers can limit the work."""
        unbound_names = [name for name in operator.parameters if name not in binding]
        bound_preconditions = (
            precondition
            for precondition in operator.preconditions
            if not any(name in precondition.fact for name in unbound_names)
        )
        if not all(precondition.is_satisfied(self._state, binding) for precondition in bound_preconditions):
            yield None
        elif not unbound_names:
            yield binding
        else:
            yield None
            for name in self._task.objects:
                if self._has_type(name, operator.parameters[unbound_names[0]]):
                    yield from self._enumerate_bindings(operator, binding | {unbound_names[0]: name})
