"""The ways in which an object that we did not make is changed."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, TypeVar

import torch

Ours = TypeVar("Ours")


def replace(owner: object, name: str, value: object) -> None:
    """Set an attribute of an object, class or module, and raise if it has none of that name.

    After a rename in the library, a plain assignment would succeed and change nothing.
    """
    getattr(owner, name)
    setattr(owner, name, value)


def wrap(owner: object, name: str, wrapper: Callable[..., Any], action: Callable[..., Any]) -> None:
    """Replace an object's method by `wrapper(stock, action, *its_arguments)`.

    An action takes the place of one with the same code. So nothing acts twice if `setup` runs
    again, as when a hook of the user's calls `trainer.test`.
    """
    link = stock = getattr(owner, name)
    while isinstance(link, _Wrapped):
        if link.wrapper is wrapper and _code(link.action) is _code(action):
            link.action = action
            return
        link = link.stock
    replace(owner, name, _Wrapped(wrapper, stock, action))


def replace_cpu_kernel(name: str, kernel: Callable[..., Any]) -> object:
    """Have an operator call `kernel(stock, *its_arguments)` for as long as the result is kept."""
    stock, library = torch.library.get_kernel(name, "CPU"), torch.library.Library("aten", "IMPL")

    def call(keys: Any, *args: Any, **kwargs: Any) -> Any:
        return kernel(partial(stock.call_boxed, keys), *args, **kwargs)

    with warnings.catch_warnings(action="ignore"):  # that a kernel is overridden
        library.impl(name, call, "CPU", with_keyset=True)
    return library


def deferred(stock: Callable[..., Any], action: Callable[..., Any], *args: Any, **kw: Any) -> Any:
    """A `wrapper` whose action gets the call as a `partial`, and makes it if it likes."""
    return action(partial(stock, *args, **kw))


@dataclass(eq=False)
class _Wrapped:
    """Unlike a closure, it can be pickled and copied with its owner."""

    wrapper: Callable[..., Any]
    stock: Callable[..., Any]
    action: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.wrapper(self.stock, self.action, *args, **kwargs)


def _code(action: Callable[..., Any]) -> object:
    return getattr(action, "__code__", action)


def mix_into(instance: object, ours: type[Ours], *, on_top: bool = False) -> Ours:
    """Make `instance` one of `ours` too, unless it is. It can still be pickled and copied.

    `ours` is a subclass of the library's class, and the instance may be of the user's subclass.
    The user's methods come first and reach ours through `super()`, or the reverse if `on_top`.
    """
    theirs = type(instance)
    if not issubclass(theirs, ours):
        bases = (ours, theirs) if on_top else (theirs, ours)
        instance.__class__ = ours if issubclass(ours, theirs) else _mixed(theirs.__name__, *bases)
    assert isinstance(instance, ours)
    return instance


@cache
def _mixed(name: str, *bases: type) -> type:
    """Make a class that pickle can't import, and so is sent as a recipe for making it again."""
    recipe = (name, *(vars(base).get("_recipe", base) for base in bases))

    def reduce(self: object, protocol: int) -> tuple[Any, ...]:
        return _blank, (recipe,), self.__getstate__()

    return type(name, bases, {"_recipe": recipe, "__reduce_ex__": reduce})


def _class_from(recipe: Any) -> type:
    if isinstance(recipe, type):
        return recipe
    name, *bases = recipe
    return _mixed(name, *map(_class_from, bases))


def _blank(recipe: Any) -> object:
    return object.__new__(_class_from(recipe))
