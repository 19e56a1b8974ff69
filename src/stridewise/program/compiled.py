"""The programs that `compile` makes."""

from __future__ import annotations

import abc
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from stridewise.dispatch.arguments import Arguments
from stridewise.dispatch.blanks import MAX_TRACES, Attempt, Blueprint, with_blanks
from stridewise.dispatch.cases import Case
from stridewise.dispatch.entry import MISS, PLAIN, traps_errors
from stridewise.dispatch.hosts import NUMPY
from stridewise.dispatch.jitted import Jitted
from stridewise.dispatch.libraries import is_foreign, is_tensor, layout_of
from stridewise.errors import StridewiseError
from stridewise.explanation.parts import name_of
from stridewise.frontend.capture.library import Output
from stridewise.frontend.capture.outside import History
from stridewise.frontend.capture.session import Refusal, Trace, definition_of
from stridewise.frontend.capture.trees import leaves, replace_leaves
from stridewise.frontend.numpy.geometry import Blank
from stridewise.frontend.products import Products
from stridewise.ir.layout import TensorSpec
from stridewise.ir.sizes import Symbols
from stridewise.options import Options
from stridewise.pipeline import TracedCompilation
from stridewise.program.base import OfCases, Program
from stridewise.program.layouts import laid_out, placeholder, require_outputs
from stridewise.runtime.native import runtime

if TYPE_CHECKING:
    from stridewise.saved.contents import Contents


class _FromFunction(Program):
    """A program that has its function, so it can trace that again, or run it plainly."""

    def __init__(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        options: Options,
        outputs: Sequence[TensorSpec] | None,
    ) -> None:
        if outputs is not None:
            require_outputs(outputs)
        products, arguments = Products.of(options, ahead_of_time=True), Arguments.of(args)
        self._function = Jitted(function, options, outputs, products)
        self._outputs, self.__name__ = outputs, name_of(function)
        self._is_foreign = any(map(is_foreign, leaves(args)))
        blanks = with_blanks(args, list(map(Blank, arguments.layouts)))
        self._blueprint = Blueprint(self._function.function, blanks, arguments, outputs, products)
        self._compile(args)
        self._blueprint.release()

    @abc.abstractmethod
    def _compile(self, args: Sequence[Any]) -> None: ...

    def _refuse(self, refusal: Refusal) -> None:
        if error := self._blueprint.error(refusal):
            raise error from None
        if self._outputs is not None:
            raise StridewiseError(f"{refusal}, so the layouts in outputs= can't be had") from None
        self._function.fall_back(str(refusal))
        self._refusal = str(refusal)

    def _mlir(self) -> str:
        from stridewise import mlir  # Loaded on demand, to keep `import stridewise` quick.

        return mlir.export(self.__name__, self._exported(), self._outputs)

    def _exported(self) -> Trace:
        """The trace for typical sizes, made on blanks. No plan has added a guard to it."""
        if self._is_foreign:
            raise StridewiseError(
                f"expected a program compiled on NumPy's arrays or on specs, found {self.__name__}, which "
                "was compiled on another library's arrays"
            )
        outcome = replace(self._blueprint, products=Products.EVERY, history=History()).principal().outcome
        if isinstance(outcome, Refusal):
            raise StridewiseError(f"{outcome}, so {self.__name__} has no graph")
        return outcome

    def _contents(self) -> Iterator[Contents]:
        """With every int argument as a run-time value, and failing that as a constant."""
        from stridewise.saved.contents import Contents

        for ints_vary in (True, False):
            blueprint = replace(self._blueprint, history=History(ints_vary), has_function=False)
            if isinstance((principal := blueprint.principal()).outcome, Trace):
                options, arity = self._function.options, len(blueprint.args)
                yield Contents(
                    self.__name__, options, arity, blueprint.arguments, blueprint.explore(principal)
                )
            elif not ints_vary:
                raise StridewiseError(
                    f"{self.__name__} can't be saved, as it now runs uncompiled: {principal.outcome}"
                )


class _Static(_FromFunction):
    """A jitted function that takes only one layout."""

    def _compile(self, args: Sequence[Any]) -> None:
        self._accepted: bytes | None = None  # The signature of the last call whose layouts were verified.
        self._signature: Callable[..., Any] = lambda *values: runtime().signature(*values)
        examples = replace_leaves(args, lambda x: isinstance(x, TensorSpec), placeholder)
        try:
            compilation = self._function.compile(examples, {})
        except Refusal as refusal:
            self._refuse(refusal)
            return
        self._explanation = self._function.explanation(compilation)
        self._on_tensors = _of_tensors(compilation) if any(map(is_tensor, leaves(args))) else None
        if not compilation.placement.obstacle:
            self._function.install(compilation, examples, {})
        compilation.trace.forget_examples()

    def __call__(self, *args: Any) -> Any:
        signature = self._signature(*args) or self._signature(*leaves(args))
        if signature != self._accepted:
            self._blueprint.arguments.sizes_in(args, self.__name__)
            self._signature = runtime().signature
            self._accepted = None if any(map(is_foreign, leaves(args))) else signature
        result = self._function(*args)
        return laid_out(result, self._outputs) if self._outputs else result

    def _contents(self) -> Iterator[Contents]:
        from stridewise.saved.contents import Contents

        if self._is_foreign and not self._on_tensors:
            raise StridewiseError(
                f"{self.__name__} can't be saved, as it was traced on CuPy's arrays. Compile it with NumPy's "
                "functions, on TensorSpecs and with a GPU target. The loaded program takes CuPy's arrays."
            )
        if not self._on_tensors:
            yield from super()._contents()
            return
        trace, compilation = self._on_tensors
        if not compilation.is_direct:
            raise StridewiseError(
                f"{self.__name__} can't be saved, as it needs PyTorch's autograd or returns a view of "
                "another tensor. Compile it under torch.no_grad(), and clone the views that it returns."
            )
        options = self._function.options
        options = replace(options, target=options.target or compilation.target.name)
        attempt, blueprint = Attempt((), Symbols(are_axes=True), trace), self._blueprint
        yield Contents(self.__name__, options, len(blueprint.args), blueprint.arguments, [attempt])


def _of_tensors(compilation: TracedCompilation) -> tuple[Trace, TracedCompilation]:
    """A trace whose graph is the one that PyTorch's gave. Call it while the script has its examples."""
    tensors = [given.example for given in compilation.trace.script.inputs]
    devices = {str(tensor.device) for tensor in tensors}
    outputs, layouts = list(map(Output, compilation.outputs)), dict(enumerate(map(layout_of, tensors)))
    place = min(devices, key=lambda device: device == "cpu")
    trace = replace(compilation.trace, graph=compilation.graph, outputs=outputs, layouts=layouts, place=place)
    return trace, compilation


class _Dynamic(OfCases, _FromFunction):
    """It traces again for sizes that no case serves, and remembers those at which that failed."""

    def _compile(self, args: Sequence[Any]) -> None:
        principal = self._blueprint.principal()
        self._refused: list[Attempt] = []
        if isinstance(principal.outcome, Refusal):
            self._refuse(principal.outcome)
        else:
            case = self._case(principal.outcome, len(args))
            self._cases, self._explanation = (case,), case.explanation(principal.sizes, NUMPY)

    def _case(self, trace: Trace, arity: int) -> Case:
        trace.forget_examples()
        return Case(self.__name__, trace, arity, self._function.options, self._function.fall_back)

    def _missed(self, args: tuple[Any, ...]) -> Any:
        sizes = self._blueprint.arguments.sizes_in(args, self.__name__)
        if (
            self._refusal
            or traps_errors()
            or any(each.has_sizes(sizes) and each.has_arguments(args) for each in self._refused)
        ):
            return PLAIN
        if len(self._cases) + len(self._refused) >= MAX_TRACES:
            self._function.fall_back(f"{definition_of(self._blueprint.function)}: it has {MAX_TRACES} traces")
            return PLAIN
        for overlap in (False, True):
            attempt = replace(self._blueprint, args=args).attempt(sizes, overlap)
            if isinstance(attempt.outcome, Refusal):
                return self._give_up(attempt, attempt.outcome, args, remember=not overlap)
            case = self._case(attempt.outcome, len(args))
            if (result := case.watched_entry()(args, {})) is not MISS:
                self._cases += (case,)
                return result
        return PLAIN

    def _give_up(self, attempt: Attempt, refusal: Refusal, args: tuple[Any, ...], remember: bool) -> Any:
        result = self._plainly(args) if refusal.raised else PLAIN  # A mistake of the caller's raises here.
        self._function.fall_back(str(refusal))
        if remember:  # But not its traceback, which holds the call's objects.
            refusal.script.inputs.clear()
            self._refused.append(replace(attempt, outcome=Refusal(str(refusal), None, refusal.script)))
        return result

    def _plainly(self, args: tuple[Any, ...]) -> Any:
        result = self._blueprint.function(*args)
        return laid_out(result, self._outputs) if self._outputs else result


def compile_program(
    function: Callable[..., Any], args: Sequence[Any], options: Options, outputs: Sequence[TensorSpec] | None
) -> Program:
    is_dynamic = any(isinstance(leaf, TensorSpec) and leaf.is_dynamic for leaf in leaves(args))
    if is_dynamic and any(map(is_foreign, leaves(args))):
        raise StridewiseError(
            "expected only specs and NumPy arrays beside a dynamic axis, found a tensor or a CuPy array. "
            "Describe it by a TensorSpec too; or for PyTorch's own functions, use torch.compile."
        )
    return (_Dynamic if is_dynamic else _Static)(function, args, options, outputs)
