"""Questions about live values, which become a guard; and the expression that the guard protects.

A rule can learn about a value only by asking. Each question is answered from the live value, and
goes into the guard with its answer. So the guard has every term that the decision rests on.

A question is a template, such as `"{}.dtype"`, and what fills it: a `Value`, or any constant.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch

# Before a model has run, this stands for its tensors. A question about it gets an assumed answer.
UNKNOWN = object()

_LITERAL = (type(None), bool, int, str)
_COMPARED = (int, float, str, torch.device, torch.Size)
_numbers = itertools.count()


class Value:
    """An expression in a site's code."""

    __slots__ = ("text",)

    def __init__(self, text: str) -> None:
        self.text = text


class Guard:
    def __init__(self, live: dict[str, object], assumes: bool = False) -> None:
        self.live, self._assumes = live, assumes  # by the name of each variable
        self.terms: list[str] = []
        self.steps: list[str] = []  # statements, which run before the action's expression
        self.constants: dict[str, object] = {}
        self._names: dict[int, str] = {}
        self._variables: dict[str, Value] = {}

    # ---- Asking

    def peek(self, value: object) -> Any:
        """The live value. Whatever it decides must be put to the guard as well."""
        if type(value) is not Value:
            return value
        return self.live.get(value.text, UNKNOWN) if self._assumes else self.live[value.text]

    def answer(self, template: str, *values: object) -> Any:
        """The same for a question."""
        given = [*map(self.peek, values)]
        unknown = any(each is UNKNOWN for each in given)
        return UNKNOWN if unknown else _question(template, len(given))(*given)

    def let(self, template: str, *values: object) -> Value:
        """A variable, which the guard sets."""
        if (text := self._text(template, values)) not in self._variables:
            self._variables[text] = variable = Value(f"v{next(_numbers)}")
            self.live[variable.text] = self.answer(template, *values)
            self.terms.append(f"({variable.text} := {text}) is {variable.text}")
        return self._variables[text]

    def holds(self, template: str, *values: object, assumed: bool = True) -> bool:
        if (answer := self.answer(template, *values)) is UNKNOWN:
            return assumed
        self._require(f"{'' if answer else 'not '}({self._text(template, values)})")
        return bool(answer)

    def fixed(self, template: str, *values: object, assumed: object = None) -> Any:
        """The answer, which must stay the same object, or an equal number, name or size."""
        if (answer := self.answer(template, *values)) is UNKNOWN:
            return assumed
        test = "==" if type(answer) in _COMPARED else "is"
        self._require(f"({self._text(template, values)}) {test} {self._name(answer)}")
        return answer

    # ---- Acting

    def expression(self, template: str, *values: object) -> Value:
        return Value(self._text(template, values))

    def call(self, function: object, /, *args: object, **kwargs: object) -> Value:
        slots = ", ".join(["{}"] * len(args) + [f"{name}={{}}" for name in kwargs])
        return self.expression(f"{{}}({slots})", function, *args, *kwargs.values())

    def step(self, template: str, *values: object) -> None:
        self.steps.append(self._text(template, values))

    def once(self, value: Value) -> Value:
        """A variable for an expression that is needed twice, or that a lazy result will hold."""
        if value.text.isidentifier():
            return value
        self.step("{} = {}", variable := Value(f"v{next(_numbers)}"), value)
        return variable

    # ---- Writing

    def _require(self, term: str) -> None:
        if term not in self.terms:
            self.terms.append(term)

    def _text(self, template: str, values: tuple[object, ...]) -> str:
        return template.format(*(v.text if type(v) is Value else self._name(v) for v in values))

    def _name(self, constant: object) -> str:
        if type(constant) in _LITERAL:
            return repr(constant)
        if id(constant) not in self._names:
            self._names[id(constant)] = name = f"c{next(_numbers)}"
            self.constants[name] = constant
        return self._names[id(constant)]


@functools.lru_cache(maxsize=4096)
def _question(template: str, count: int) -> Callable[..., Any]:
    names = [f"_{index}" for index in range(count)]
    function: Callable[..., Any] = eval(f"lambda {', '.join(names)}: {template.format(*names)}", {})
    return function
