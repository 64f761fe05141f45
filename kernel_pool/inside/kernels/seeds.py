"""Gives a fork's random generators new seeds: all of them, or those that nobody seeded."""

from __future__ import annotations

import ctypes
import functools
import gc
import hashlib
import os
import random
import sys
import weakref
from collections.abc import Callable
from typing import Any

_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")


def renew_libraries() -> None:
    """Reseed the global generators of NumPy, SymPy and PyTorch."""
    for name in ("numpy.random", "sympy.core.random", "torch"):
        if module := sys.modules.get(name):
            module.seed()


def renew_all() -> None:
    """Reseed the global generators, and those that cells have made."""
    random.seed()
    renew_libraries()
    numpy: Any = sys.modules.get("numpy.random")
    kinds = (random.Random, numpy.Generator, numpy.RandomState) if numpy else (random.Random,)
    for each in _instances(kinds):
        if isinstance(each, random.Random):
            each.seed()
        else:
            bits = getattr(each, "bit_generator", None) or each._bit_generator
            bits.state = type(bits)().state


class Unseeded:
    """Knows which generators have their state from the system, and so differ from run to run.

    It sees each call that seeds a generator or sets its state, so make it before the first cell.
    """

    def __init__(self) -> None:
        self._states: set[bytes] = set()
        """Digests of states read from unseeded generators. Restoring one seeds nothing."""
        self._pythons: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._entropies: set[int] = set()
        """What NumPy has drawn for a `SeedSequence`, unless a cell has read it since."""
        self._numpys: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
        """For a bit generator that was seeded again or set, whether it is unseeded now. It goes by
        its lock, as it takes no weak reference itself.
        """
        self._torches: list[Any] = []
        self._torch_seeds: set[int] = set()
        self._watch_python()
        sys.meta_path.insert(
            0, _AfterImport({"numpy.random": self._watch_numpy, "torch": self._watch_torch})
        )

    def renew(self) -> None:
        """Reseed the unseeded generators. Two that had the same state still do afterwards."""
        salt = os.urandom(16)

        def seed_for(state: Any) -> int:
            return int.from_bytes(_digest((salt, state)), "big")

        for each in list(self._pythons.values()):
            random.Random.seed(each, seed_for(random.Random.getstate(each)))
        if numpy := sys.modules.get("numpy.random"):
            self._renew_numpy(numpy, seed_for)
        for each in self._torches:
            if each.initial_seed() in self._torch_seeds:
                each.manual_seed(seed_for(each.get_state().tolist()) >> 65)

    def _watch_python(self) -> None:
        def note(generator: Any, is_unseeded: bool) -> None:
            if is_unseeded:
                self._pythons[id(generator)] = generator
            else:
                self._pythons.pop(id(generator), None)

        def seeded(_: None, generator: Any, a: Any = None, version: int = 2) -> None:
            note(generator, a is None)

        def read(state: Any, generator: Any) -> None:
            if id(generator) in self._pythons:
                self._states.add(_digest(state))

        def restored(_: None, generator: Any, state: Any) -> None:
            note(generator, _digest(state) in self._states)

        shared = vars(random)["_inst"]
        for name, then in (("seed", seeded), ("getstate", read), ("setstate", restored)):
            _follow(random.Random, name, then)
            setattr(random, name, getattr(shared, name))
        sympy = getattr(sys.modules.get("sympy.core.random"), "__dict__", {})
        for each in (shared, *sympy.values()):
            if type(each) is random.Random:
                note(each, True)

    def _watch_numpy(self, numpy: Any) -> None:
        def seeded(_: None, bits: Any, seed: Any) -> None:
            self._numpys[bits.lock] = seed is None

        def read(state: Any, bits: Any) -> None:
            if self._is_unseeded(bits):
                self._states.add(_digest(_plain(state)))

        def restored(_: None, bits: Any, state: Any) -> None:
            self._numpys[bits.lock] = _digest(_plain(state)) in self._states

        self._entropy_of = vars(numpy.SeedSequence)["entropy"].__get__
        _follow(numpy.bit_generator, "randbits", lambda drawn, _: self._entropies.add(drawn))
        _follow_attribute(numpy.SeedSequence, "entropy", self._forget_entropy)
        _follow(numpy.MT19937, "_legacy_seeding", seeded)
        for kind in filter(None, map(vars(numpy).get, _BIT_GENERATORS)):
            _follow_attribute(kind, "state", read, restored)
        self._numpys[numpy.mtrand._rand._bit_generator.lock] = True

    def _forget_entropy(self, entropy: Any, _: Any) -> None:
        """Treat entropy that a cell has read as a seed, since it may have been shown or saved."""
        if type(entropy) is int:
            self._entropies.discard(entropy)

    def _is_drawn(self, sequence: Any) -> bool:
        numpy: Any = sys.modules["numpy.random"]
        entropy = self._entropy_of(sequence) if isinstance(sequence, numpy.SeedSequence) else None
        return type(entropy) is int and entropy in self._entropies

    def _is_unseeded(self, bits: Any) -> bool:
        known = self._numpys.get(bits.lock)
        return self._is_drawn(bits._seed_seq) if known is None else known

    def _renew_numpy(self, numpy: Any, seed_for: Callable[[Any], int]) -> None:
        shared = numpy.mtrand._rand
        found = _instances((numpy.BitGenerator, numpy.RandomState, numpy.SeedSequence))
        found = {id(each): each for each in (*found, shared, shared._bit_generator)}.values()
        renewed = [e for e in found if isinstance(e, numpy.BitGenerator) and self._is_unseeded(e)]
        for bits in renewed:
            bits.state = type(bits)(seed_for(_plain(bits.state))).state
        numbers = set(map(id, renewed))
        for each in found:
            if isinstance(each, numpy.RandomState) and id(each._bit_generator) in numbers:
                each.set_state(each._bit_generator.state)  # it may hold a normal draw in reserve
            elif self._is_drawn(each):  # for the generators that it has yet to spawn
                kept = ("spawn_key", "pool_size", "n_children_spawned")
                each.__init__(
                    seed_for(self._entropy_of(each)), **{name: getattr(each, name) for name in kept}
                )

    def _watch_torch(self, torch: Any) -> None:
        """Note the seeds that PyTorch draws. A generator tells which seed its state came from."""

        def drew(seed: int, generator: Any) -> None:
            self._torch_seeds.add(seed)
            if not any(each is generator for each in self._torches):
                self._torches.append(generator)

        _follow(torch.Generator, "seed", drew)
        drew(torch.default_generator.initial_seed(), torch.default_generator)


class _AfterImport:
    """A finder that calls a function with each of some modules, once that module has loaded."""

    def __init__(self, calls: dict[str, Callable[[Any], None]]) -> None:
        self._calls = calls
        for name in calls.keys() & sys.modules.keys():
            calls.pop(name)(sys.modules[name])

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self._calls:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (each.find_spec(name, path, target) for each in later if hasattr(each, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec and spec.origin and spec.submodule_search_locations:
            _follow(spec.loader, "exec_module", lambda _, module: self._loaded(name, module))
        return spec

    def _loaded(self, name: str, module: Any) -> None:
        if module.__name__ == name and name in self._calls:
            self._calls.pop(name)(module)


def _follow(owner: Any, name: str, then: Callable[..., None]) -> None:
    """After each call of that function, call `then` with its result and its arguments."""
    _replace(owner, name, _followed(getattr(owner, name), then))


def _follow_attribute(
    kind: type, name: str, read: Callable[..., None], written: Callable[..., None] | None = None
) -> None:
    old = vars(kind)[name]
    setter = written and _followed(old.__set__, written)
    _replace(kind, name, property(_followed(old.__get__, read), setter, doc=old.__doc__))


def _followed(function: Callable[..., Any], then: Callable[..., None]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        result = function(*arguments, **options)
        then(result, *arguments, **options)
        return result

    return call


def _replace(owner: Any, name: str, value: Any) -> None:
    try:
        setattr(owner, name, value)
    except TypeError:  # a class that is written in C, whose calls nothing else can see
        gc.get_referents(vars(owner))[0][name] = value
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(owner))


def _instances(kinds: tuple[type, ...]) -> list[Any]:
    """The objects of these kinds that this kernel made. The template's are frozen."""
    return [each for each in gc.get_objects() if issubclass(type(each), kinds)]


def _plain(state: Any) -> Any:
    """What tells the states of NumPy's generators apart, in either of their forms."""
    inner = state["state"] if isinstance(state, dict) else {"key": state[1], "pos": state[2]}
    return [(name, getattr(each, "tolist", lambda e=each: e)()) for name, each in inner.items()]


def _digest(state: Any) -> bytes:
    return hashlib.sha256(repr(state).encode()).digest()[:16]
