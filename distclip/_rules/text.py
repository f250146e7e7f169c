"""`parse_rule` builds rules from text in Python's call syntax. The text is read with `ast`, and never evaluated."""

from __future__ import annotations

import ast
import difflib
import inspect
import math
from collections.abc import Iterable
from numbers import Real
from typing import Any, cast

from distclip._rules.norm import Norm
from distclip._rules.rule import BuiltIn, Rule, checked_rule, is_in_distclip

LONGEST = 100_000  # A text may have this many characters.
DEEPEST = 20  # Calls may be nested this deep.
_WORDS = {"none": None, "null": None, "true": True, "false": False, "inf": math.inf}
_AROUND = 40  # An error shows this many characters on each side of the mistake.


def parse_rule(text: str) -> Rule:
    """Build a built-in rule from text such as `"Chain(SkipSpikes(), Norm(1.0))"`.

    The text holds rules, literals and `inf`. Case does not matter in a rule's name, or in `none`, `true` and `false`,
    and `null` is `None`. A bare name takes its defaults, and a bare number is a `Norm`.

    Example:
        >>> distclip.parse_rule("chain(value(5), 1.0)")
        Chain(Value(clip_value=5.0), Norm(max_norm=1.0, norm_type=2.0))
    """
    if not isinstance(text, str):
        raise TypeError(f"parse_rule takes a string such as 'Norm(1.0)', not {type(text).__name__}.")
    if len(text) > LONGEST:
        raise ValueError(f"A rule's text may have {LONGEST:,} characters, and this has {len(text):,}; use patterns.")
    text = "\n".join(text.strip().replace("\r\n", "\r").split("\r"))
    if not text:
        raise ValueError("The rule's text is empty; write one such as 'Norm(1.0)', or 'Norm(None)' to clip nothing.")
    try:
        tree = ast.parse(text, mode="eval").body
    except SyntaxError as error:
        where = _excerpt(text, error.lineno or 1, (error.offset or 1) - 1)
        cure = " A pattern needs quotes, which a shell may have removed." if "*" in text else ""
        raise ValueError(f"The rule's text is not a call like Norm(1.0): {error.msg}.{cure}{where}") from None
    except (MemoryError, RecursionError):  # Python's parser reports deep nesting with these.
        raise ValueError("The rule's text is nested too deeply; write a call like Norm(1.0).") from None
    return _TextReader(text).rule(tree, 0)


def as_rule(rule: Rule | str | float, name: str = "rule") -> Rule:
    """Check an argument that takes a rule, its text or a number. A number means what its text does."""
    if isinstance(rule, Real) and not isinstance(rule, bool):
        return Norm(float(rule))
    return parse_rule(rule) if isinstance(rule, str) else checked_rule(cast(Rule, rule), name)


class _TextReader:
    def __init__(self, text: str) -> None:
        self._text = text
        self._rules = {kind.__name__.lower(): kind for kind in _built_in_rules(BuiltIn)}
        self._signatures = {kind: inspect.signature(kind) for kind in self._rules.values()}

    def rule(self, node: ast.expr, depth: int) -> Rule:
        value = self._as_rule(node, self._value(node, depth))
        if not isinstance(value, Rule):
            cure = "put several in a Chain(...)" if isinstance(value, list) else "write one such as Norm(1.0)"
            raise self._error(ValueError, node, f"A rule is expected here; {cure}, or Norm(None) to clip nothing.")
        return value

    def _as_rule(self, node: ast.expr, value: Any) -> Any:
        is_number = isinstance(value, Real) and not isinstance(value, bool)
        return self._build(node, self._rules["norm"], [value], {}) if is_number else value

    def _value(self, node: ast.expr, depth: int) -> Any:
        if isinstance(node, ast.Constant) and isinstance(node.value, (int, float, str, type(None))):
            return node.value
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, (ast.USub, ast.UAdd)):
            value = self._value(node.operand, depth) if isinstance(node.operand, (ast.Constant, ast.Name)) else None
            if type(value) in (int, float):
                return -value if isinstance(node.op, ast.USub) else value  # type: ignore[operator]
        elif isinstance(node, ast.Name):
            word = node.id.lower()
            return _WORDS[word] if word in _WORDS else self._build(node, self._kind(node), [], {})
        elif isinstance(node, (ast.List, ast.Tuple)):
            return [self._value(item, depth) for item in node.elts]
        elif isinstance(node, ast.Dict):
            return self._groups(node, depth)
        elif isinstance(node, ast.Call):
            return self._call(node, depth + 1)
        raise self._error(ValueError, node, "A rule's text may hold only rules, numbers, strings, lists and dicts.")

    def _groups(self, node: ast.Dict, depth: int) -> dict[str, Any]:
        groups: dict[str, Any] = {}
        for key, value in zip(node.keys, node.values, strict=True):
            if not (isinstance(key, ast.Constant) and isinstance(key.value, str)):
                raise self._error(TypeError, key or value, "A group's name must be a string in quotes.")
            if key.value in groups:
                raise self._error(ValueError, key, "This group is named twice; give each a name of its own.")
            if isinstance(value, (ast.List, ast.Tuple)) and len(value.elts) == 2:
                groups[key.value] = self._value(value.elts[0], depth), self.rule(value.elts[1], depth)
            else:
                raise self._error(TypeError, value, "A group must be a pair, as in ('head.*', Norm(1.0)).")
        return groups

    def _call(self, node: ast.Call, depth: int) -> Rule:
        if depth > DEEPEST:
            raise self._error(ValueError, node, f"A rule's text may be {DEEPEST} calls deep; flatten the Chains.")
        kind = self._kind(node.func)
        read = self.rule if kind.__name__ == "Chain" else self._value
        positional = [read(item, depth) for item in node.args]
        settings = dict[str, Any]()
        known = [name for name, each in self._signatures[kind].parameters.items() if each.kind != each.VAR_POSITIONAL]
        for keyword in node.keywords:
            name = keyword.arg or "**"
            if name not in known:
                has = f"It has {', '.join(known) or 'none'}."
                raise self._error(TypeError, keyword, f"{kind.__name__} has no such setting.{_near(name, known)} {has}")
            if name in settings:
                raise self._error(TypeError, keyword, f"{name} is given twice; remove one.")
            settings[name] = self._value(keyword.value, depth)
        if kind.__name__ == "Groups":
            positional[1:] = [self._rest(node, rest) for rest in positional[1:]]
            if "rest" in settings:
                settings["rest"] = self._rest(node, settings["rest"])
        return self._build(node, kind, positional, settings)

    def _rest(self, node: ast.expr, value: Any) -> Any:
        if isinstance(value, str):
            raise self._error(ValueError, node, "Write the rule for the rest without quotes.")
        return self._as_rule(node, value)

    def _kind(self, node: ast.expr) -> type[Rule]:
        name = ""
        if isinstance(node, ast.Name):
            name = node.id
            if name.lower() in self._rules:
                return self._rules[name.lower()]
        elif isinstance(node, ast.Attribute):  # It is refused, but its last part may suggest a rule.
            name = node.attr
        names = sorted(kind.__name__ for kind in self._rules.values())
        others = f"The rules are {', '.join(names)}. A pattern or other string needs quotes."
        raise self._error(ValueError, node, f"This is no rule's name.{_near(name, [*names, *_WORDS])} {others}")

    def _build(self, node: ast.expr, kind: type[Rule], positional: list[Any], settings: dict[str, Any]) -> Rule:
        try:
            self._signatures[kind].bind(*positional, **settings)
        except TypeError as error:
            usage = ", ".join(map(_without_annotation, self._signatures[kind].parameters.values()))
            raise self._error(TypeError, node, f"{kind.__name__}: {error}. It takes {usage}.") from None
        try:
            return kind(*positional, **settings)
        except (TypeError, ValueError) as error:
            raise self._error(TypeError if isinstance(error, TypeError) else ValueError, node, str(error)) from None

    def _error(self, kind: type[Exception], node: ast.expr | ast.keyword, message: str) -> Exception:
        line = self._text.split("\n")[node.lineno - 1]
        column = len(line.encode()[: node.col_offset].decode())  # `ast` counts bytes.
        return kind(message + _excerpt(self._text, node.lineno, column))


def _built_in_rules(base: type[BuiltIn]) -> Iterable[type[Rule]]:
    for kind in base.__subclasses__():
        if not is_in_distclip(kind):
            continue
        if "_checks" in vars(kind):
            yield kind
        else:  # A class without settings of its own is only a base, as `Combination` is.
            yield from _built_in_rules(kind)


def _without_annotation(parameter: inspect.Parameter) -> str:
    by_name = " (by name)" if parameter.kind == parameter.KEYWORD_ONLY else ""
    return f"{parameter.replace(annotation=parameter.empty)}{by_name}"


def _near(name: str, known: list[str]) -> str:
    by_lower = {each.lower(): each for each in known}
    found = difflib.get_close_matches(name[:100].lower(), by_lower, 1, 0.5)
    return f" Did you mean {by_lower[found[0]]}?" if found else ""


def _excerpt(text: str, line: int, column: int) -> str:
    """Two lines that point at a place in the text."""
    whole = "".join(text.split("\n")[line - 1 : line])
    start = max(column - _AROUND, 0)
    shown = "".join(letter if letter.isprintable() else " " for letter in whole[start : column + _AROUND])
    return f"\n  {shown}\n  {' ' * (column - start)}^"
