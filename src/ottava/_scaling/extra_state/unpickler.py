"""An allow-list unpickler that imports nothing and calls nothing.

Where `pickle` would import a name or build an object, this one returns an inert record of the request.
A subclass of `pickle.Unpickler` would do less: the stream could still set attributes on what it is allowed
to name, and one wrong memo index makes it allocate gigabytes.
"""

import io
import itertools
import pickletools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .errors import ExtraStateError

# The largest real pickles list an amax tensor for every module of the model, at about 25 opcodes each.
MAX_OPCODES = 500_000

_LITERALS = {
    *("BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT"),
    *("SHORT_BINUNICODE", "BINUNICODE", "SHORT_BINBYTES", "BINBYTES"),
}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}


@dataclass(frozen=True, eq=False)
class Global:
    """A class or function that the stream names, as `module.name`."""

    name: str


@dataclass(frozen=True, eq=False)
class Call:
    """An object that the stream would build as `name(*args)`. Attributes set on it afterwards are dropped."""

    name: str
    args: tuple[Any, ...]


@dataclass(frozen=True, eq=False)
class Reference:
    """A persistent ID, by which `torch.save` points to a storage kept outside the pickle."""

    id: Any


def unpickle(stream: io.BytesIO, allowed: Callable[[str], bool]) -> Any:
    """Reads one pickle into plain values and records, and leaves `stream` just after it.

    The pickle may mention any name, but may ask to call only those that are `allowed`. A dictionary key that is
    not a string becomes None. A malformed stream raises whatever it trips, so call this under `parsing`.
    """
    machine = _Machine(allowed)
    for opcode, argument, _ in itertools.islice(pickletools.genops(stream), MAX_OPCODES):
        if opcode.name == "STOP":
            (result,) = machine.stack
            return result
        machine.step(opcode.name, argument)
    raise ExtraStateError(f"is too large: its pickle has more than {MAX_OPCODES:,} opcodes")


class _Machine:
    """The part of pickle's stack machine that protocols 2 to 5 use for dictionaries of tensors and recipes."""

    def __init__(self, allowed: Callable[[str], bool]) -> None:
        self.allowed = allowed
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.memo: dict[int, Any] = {}

    def step(self, opcode: str, argument: Any) -> None:
        match opcode:
            case "PROTO" | "FRAME":
                pass
            case "MARK":
                self.marks.append(len(self.stack))
            case "MEMOIZE":
                self.memo[len(self.memo)] = self.stack[-1]
            case "BINPUT" | "LONG_BINPUT":
                self.memo[argument] = self.stack[-1]
            case "APPEND" | "APPENDS":
                items = self._pop(1) if opcode == "APPEND" else self._pop_to_mark()
                self.stack[-1].extend(items)
            case "SETITEM" | "SETITEMS":
                items = self._pop(2) if opcode == "SETITEM" else self._pop_to_mark()
                pairs = zip(items[::2], items[1::2], strict=True)
                # Hashing any other key could recurse without bound, and dropping it could pass junk off as {}.
                self.stack[-1].update((key if isinstance(key, str) else None, value) for key, value in pairs)
            case "BUILD":
                self._pop(1)
            case _:
                self.stack.append(self._value(opcode, argument))

    def _value(self, opcode: str, argument: Any) -> Any:
        match opcode:
            case _ if opcode in _LITERALS:
                return argument
            case _ if opcode in _CONSTANTS:
                return _CONSTANTS[opcode]
            case "BINGET" | "LONG_BINGET":
                return self.memo[argument]
            case "EMPTY_LIST":
                return []
            case "EMPTY_DICT":
                return {}
            case "TUPLE":
                return self._pop_to_mark()
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                return self._pop(int(opcode[-1]))
            case "GLOBAL":
                return Global(argument.replace(" ", "."))
            case "STACK_GLOBAL":
                return _stack_global(*self._pop(2))
            case "BINPERSID":
                return Reference(*self._pop(1))
            case "REDUCE" | "NEWOBJ":
                return self._call(*self._pop(2))
        raise ExtraStateError(f"is damaged or not Transformer Engine's: its pickle uses the opcode {opcode}")

    def _call(self, target: Any, args: Any) -> Call:
        if not isinstance(target, Global) or not isinstance(args, tuple):
            raise ExtraStateError("is refused because its pickle calls something other than a named class or function")
        if not self.allowed(target.name):
            raise ExtraStateError(f"is refused because its pickle calls {target.name[:200]!r}, which is not allowed")
        return Call(target.name, args)

    def _pop(self, count: int) -> tuple[Any, ...]:
        return tuple(reversed([self.stack.pop() for _ in range(count)]))

    def _pop_to_mark(self) -> tuple[Any, ...]:
        return self._pop(len(self.stack) - self.marks.pop())


def _stack_global(module: str, name: str) -> Global:
    # Joining copies both strings, and the memo lets a stream repeat a long one for two bytes.
    if len(module) + len(name) > 500:
        raise ExtraStateError("is damaged: its pickle holds a name of more than 500 characters")
    return Global(".".join((module, name)))
