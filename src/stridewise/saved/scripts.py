"""A trace's script as plain data.

The lines that do not depend on the arguments are run once, while saving, so globals and captured arrays
become constants. The rest become expression trees, `[form, *operands]`. Loading spells those anew from a
fixed table of forms, with generated names: nothing in a file is Python text.
"""

from __future__ import annotations

import ast
import builtins
import operator
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from stridewise.frontend.capture.purity import is_namedtuple
from stridewise.frontend.capture.script import Input, Script
from stridewise.frontend.capture.session import Trace
from stridewise.ir.encoding import Unencodable
from stridewise.saved.names import field_names
from stridewise.saved.values import Decoder, Encoder

Tree = list[Any]

_BINARY = {
    "+": ast.Add,
    "-": ast.Sub,
    "*": ast.Mult,
    "/": ast.Div,
    "//": ast.FloorDiv,
    "%": ast.Mod,
    "**": ast.Pow,
}
_UNARY = {"negative": ast.USub, "not": ast.Not}
_COMPARISONS = {"is": ast.Is, "==": ast.Eq}
_DISPLAYS = {"tuple": ast.Tuple, "list": ast.List, "set": ast.Set}
_FORMS: dict[type, str] = {
    kind: form for table in (_BINARY, _UNARY, _COMPARISONS, _DISPLAYS) for form, kind in table.items()
}


class ScriptEncoder:
    """Guards with the `ignored` labels are left out."""

    def __init__(self, trace: Trace, arity: int, values: Encoder, ignored: Collection[str] = ()) -> None:
        self._trace, self._values, self._ignored = trace, values, ignored
        self._known = dict(trace.script.constants)
        self._varying: dict[str, Tree] = {f"a{k}": ["argument", k] for k in range(arity)}
        self._steps: list[Tree] = []
        self._identities = 0

    def encode(self) -> dict[str, Any]:
        trace, script = self._trace, self._trace.script
        for line in script.lines:
            if (label := script.reasons.get(line)) not in self._ignored:
                self._line(ast.parse(line).body[0], label)
        for write in (node for node in trace.graph.effects if node.op == "write"):
            if (given := script.inputs[write.args[1].attr]).variable not in self._varying:
                raise Unencodable(f"{write.origin}: it changes {given.label}, which is not an argument")
        inputs = [[self._about(x.label, ast.Name(x.variable)), x.label] for x in script.inputs]
        self._varying |= {f"r{k}": ["output", k] for k in range(len(trace.outputs))}
        result = self._about("its result", ast.parse(trace.result, mode="eval").body)
        return {"steps": self._steps, "inputs": inputs, "result": result}

    def _line(self, statement: Any, label: str | None) -> None:
        expression = statement.value if label is None else statement.test.operand
        if not any(isinstance(node, ast.Name) and node.id in self._varying for node in ast.walk(expression)):
            value = eval(compile(ast.Expression(expression), "<stridewise script>", "eval"), self._known)
            if label is None:
                self._known[statement.targets[0].id] = value
            elif not value:
                raise Unencodable(f"{label} has changed since it was compiled")
        elif label is None:
            tree = self._about("its arithmetic on numbers", expression)
            self._varying[statement.targets[0].id] = ["step", len(self._steps)]
            self._steps.append(["let", tree])
        else:
            self._steps.append(["require", self._about(label, expression), label])

    def _about(self, label: str, expression: ast.expr) -> Tree:
        try:
            return self._tree(expression)
        except Unencodable as error:
            raise Unencodable(f"{label} involves {error}") from None

    def _constant(self, name: str) -> Any:
        return self._known[name] if name in self._known else getattr(builtins, name)

    def _tree(self, node: ast.expr) -> Tree:
        tree = self._tree
        match node:
            case ast.Name(name):
                return self._varying.get(name) or ["constant", self._values.value(self._constant(name))]
            case ast.Constant(value):
                return ["constant", self._values.value(value)]
            case ast.Compare(ast.Call(ast.Name("type"), [value]), [ast.Is()], [ast.Name(name)]) if (
                is_namedtuple(self._constant(name))
            ):
                fields, getter = (self._values.value(x) for x in (self._constant(name)._fields, field_names))
                return ["==", ["call", ["constant", getter], tree(value)], ["constant", fields]]
            case ast.Compare(_, [ast.Is()], _) if self._names_mutable(node):
                raise Unencodable("an argument that the function also reaches in another way")
            case ast.Call(ast.Name("id"), [ast.Name(name)]) if name not in self._varying:
                self._identities -= 1  # No argument of another process is this object.
                return ["constant", self._identities]
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]) if type(op) in _FORMS:
                return [_FORMS[type(op)], tree(left), tree(right)]
            case ast.UnaryOp(op, operand):
                return [_FORMS[type(op)], tree(operand)]
            case ast.Tuple(items) | ast.List(items) | ast.Set(items):
                return [_FORMS[type(node)], *map(tree, items)]
            case ast.Dict(keys, items):
                return ["dict", *(tree(x) for pair in zip(keys, items, strict=True) for x in pair if x)]
            case ast.Call(function, args, []):
                operands = list(map(tree, args))  # A class among these says more than what builds one.
                return ["call", tree(function), *operands]
            case ast.Call(function, [], [ast.keyword(None, value)]):
                return ["call with keywords", tree(function), tree(value)]
            case ast.BoolOp(ast.Or(), operands):
                return ["or", *map(tree, operands)]
            case ast.IfExp(condition, yes, no):
                return ["if", tree(condition), tree(yes), tree(no)]
            case ast.Subscript(owner, key):
                return ["item", tree(owner), tree(key)]
            case ast.Attribute(owner, "shape"):
                return ["shape", tree(owner)]
            case ast.Starred(value):
                return ["each", tree(value)]
            case ast.NamedExpr(ast.Name(name), value):
                self._varying[name] = ["shared", len(self._varying)]
                return ["share", self._varying[name][1], tree(value)]
        raise Unencodable("an attribute or a method of an argument")

    def _names_mutable(self, comparison: ast.Compare) -> bool:
        sides = (comparison.left, *comparison.comparators)
        names = [x.id for x in sides if isinstance(x, ast.Name) and x.id in self._known]
        return any(isinstance(self._known[name], (list, dict, set, np.ndarray)) for name in names)


class ScriptDecoder:
    def __init__(self, values: Decoder) -> None:
        self._values, self._script = values, Script()
        self._steps: list[str] = []

    def decode(self, data: dict[str, Any], sizes: int) -> tuple[Script, str]:
        """The script, and the expression for the result. The first `sizes` inputs are dynamic sizes."""
        script = self._script
        for kind, tree, *label in data["steps"]:
            if kind == "let":
                self._steps.append(script.let(self._text(tree)))
            else:
                self._steps.append("")  # A guard has a number, but no variable.
                script.require(self._text(tree), str(label[0]))
        for slot, (tree, label) in enumerate(data["inputs"]):
            variable = self._text(tree)
            if slot < sizes:
                script.define(f"x{slot}", variable)
            example = script.constants.get(variable)
            script.inputs.append(Input(f"x{slot}" if slot < sizes else variable, example, str(label)))
        return script, self._text(data["result"])

    def _text(self, tree: Tree) -> str:
        return ast.unparse(self._node(tree))

    def _node(self, tree: Tree) -> ast.expr:
        form, *operands = tree
        match form:
            case "constant":
                value = self._values.value(operands[0])
                return ast.Name(
                    value.__name__ if value is type or value is len else self._script.constant(value)
                )
            case "argument" | "output" | "shared":
                return ast.Name(_NAMES[form] + str(_number(operands[0])))
            case "step":
                return ast.Name(self._steps[operands[0]])
            case "share":
                return ast.NamedExpr(ast.Name(f"t{_number(operands[0])}"), self._node(operands[1]))
        return _BUILDERS[form](*map(self._node, operands))


def _number(data: Any) -> int:
    return abs(operator.index(data))


_NAMES = {"argument": "a", "output": "r", "shared": "t"}
_BUILDERS: dict[str, Callable[..., ast.expr]] = {
    **{form: lambda a, b, op=op: ast.BinOp(a, op(), b) for form, op in _BINARY.items()},
    **{form: lambda a, op=op: ast.UnaryOp(op(), a) for form, op in _UNARY.items()},
    **{form: lambda a, b, op=op: ast.Compare(a, [op()], [b]) for form, op in _COMPARISONS.items()},
    **{form: lambda *items, kind=kind: kind(list(items)) for form, kind in _DISPLAYS.items()},
    "dict": lambda *items: ast.Dict(list(items[::2]), list(items[1::2])),
    "call": lambda function, *args: ast.Call(function, list(args), []),
    "call with keywords": lambda function, keywords: ast.Call(function, [], [ast.keyword(None, keywords)]),
    "or": lambda *operands: ast.BoolOp(ast.Or(), list(operands)),
    "if": ast.IfExp,
    "item": ast.Subscript,
    "shape": lambda array: ast.Attribute(array, "shape"),
    "each": ast.Starred,
}
