"""Notes the environment variables that the project's Python code asks for and does not find."""

from __future__ import annotations

import itertools
import os
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

from .askers import Askers, frames
from .wrapping import when_imported, wrap

_DROPS_A_VALUE = ("POP_TOP", "PRINT_EXPR", "CALL_INTRINSIC_1")


def peek(name: str) -> str | None:
    """A variable's value, with no note."""
    value = os.environ._data.get(os.fsencode(name))  # pyright: ignore[reportAttributeAccessIssue]
    return None if value is None else os.fsdecode(value)


class Variables:
    def __init__(
        self, askers: Askers, note: Callable[[str, str], None], on_search_path: Callable[[], None]
    ) -> None:
        self._askers, self._note, self._on_search_path = askers, note, on_search_path
        self._missed: set[str] = set()  # by libraries, for their own sake
        self._defaults: set[str] = set()  # those of them that a library has then set
        self._removed: set[str] = set()  # a local run would not have these by now either
        # matplotlib asks for one thousands of times, and a look at the stack is not free.
        self._spelled_by_libraries: dict[tuple[int, str], CodeType] = {}
        self._is_compiling: Callable[[], bool] = bool
        self._watch_environ()
        self._watch_copies()
        wrap(type(os.environ), "__iter__", self._list)
        when_imported("torch.compiler", self._hide_from_torch)
        when_imported("pydantic_settings", self._watch_pydantic)
        when_imported("click.core", self._watch_click)

    def lacks(self, name: str) -> bool:
        """Whether the variable is unset or only has a default here, so a local run could differ."""
        is_cleared = peek("PATH") is None
        is_missing = name in self._defaults or peek(name) is None
        return is_missing and name not in self._removed and not is_cleared

    def _read(self, name: Any) -> None:
        if type(name) is not str or not name.isascii() or not self.lacks(name):
            return
        caller = self._askers.caller()
        if caller and (caller.f_code.co_name == "delitem" or _only_pops(caller)):  # or monkeypatch
            self._removed.add(name)
        elif self._askers.project_asks(lambda each: type(each) is str and each == name):
            self._note("variable", name)
        elif caller:
            self._missed.add(name)
            if name in (code := caller.f_code).co_consts:
                self._spelled_by_libraries[id(code), name] = code

    def _watch_environ(self) -> None:
        encode = os.environ.encodekey
        passing = (os.getenv.__code__.co_filename, type(os.environ).get.__code__.co_filename)

        def encodekey(name: str) -> Any:
            """Note a lookup. `os.environ` calls this first, so it is in no KeyError's traceback."""
            frame: Any = None if self._is_compiling() else sys._getframe(1)
            if frame and frame.f_code.co_name == "__getitem__" and type(name) is str:
                while frame.f_back and frame.f_code.co_filename in passing:
                    frame = frame.f_back
                if (id(frame.f_code), name) not in self._spelled_by_libraries:
                    self._read(name)
            return encode(name)

        def put(real: Any, environ: Any, name: Any, value: Any) -> None:
            real(environ, name, value)
            if name in self._missed and not self._askers.is_own(self._askers.caller()):
                self._defaults.add(name)  # as `load_dotenv` sets only what is missing
            else:
                self._defaults.discard(name)
            self._missed.discard(name)
            if name == "PYTHONPATH":
                self._on_search_path()

        os.environ.encodekey = encodekey
        wrap(type(os.environ), "__setitem__", put)

    def _list(self, real: Any, environ: Any) -> Any:
        """When the project's code lists all the variables, note each name that the code spells out.

        Later lookups in that list or its copy cannot be seen.
        """
        caller = self._askers.caller()
        if caller and self._askers.is_own(caller) and not _is_calling(caller, "copy"):
            codes = [*_with_inner(caller.f_code)]
            constants = (each for code in codes for each in code.co_consts)
            texts = [e for each in constants for e in (each if type(each) is tuple else [each])]
            names = [text for text in texts if type(text) is str and text.isupper()]
            self._declared([name for name in names if name.isidentifier()])
            if any("startswith" in code.co_names for code in codes):
                for name in names:
                    self._note("prefix", name)
        return real(environ)

    def _watch_copies(self) -> None:
        read = self._read

        class Copy(dict):
            def __contains__(self, name: Any) -> bool:
                return dict.__contains__(self, name) or bool(read(name))

            def __missing__(self, name: Any) -> Any:
                read(name)
                raise KeyError(name)

            def get(self, name: Any, default: Any = None) -> Any:
                return dict.get(self, name) if name in self else default

            def __reduce__(self) -> Any:
                return dict, (dict(self),)

        def tell_yaml(module: Any) -> None:
            for kind in (module.SafeRepresenter, module.Representer):
                kind.add_representer(Copy, kind.represent_dict)

        Copy.__name__ = Copy.__qualname__ = "dict"
        wrap(type(os.environ), "copy", lambda real, environ: Copy(real(environ)))
        when_imported("yaml.representer", tell_yaml)

    def _hide_from_torch(self, compiler: Any) -> None:
        """Take no notes under `torch.compile`, which could not follow a look at the stack."""
        self._is_compiling = compiler.is_dynamo_compiling

    def _declared(self, names: list[Any]) -> None:
        for name in names:
            if type(name) is str and self.lacks(name):
                self._note("variable", name)

    def _watch_pydantic(self, module: Any) -> None:
        """Note the fields of pydantic's settings, since it reads all the variables at once."""

        def find(real: Any, source: Any, field: Any, field_name: str) -> Any:
            found = real(source, field, field_name)
            home = sys.modules.get(source.settings_cls.__module__)
            if self._askers.is_own_module(vars(home) if home else {}):
                alias = field.validation_alias
                name = alias if type(alias) is str else f"{source.env_prefix}{field_name}"
                self._declared([name] if source.case_sensitive else [name, name.upper()])
            return found

        wrap(module.EnvSettingsSource, "get_field_value", find)

    def _watch_click(self, module: Any) -> None:
        """Note the `envvar` of the project's options in click, and so in typer."""

        def find(real: Any, parameter: Any, context: Any) -> Any:
            if parameter.envvar and any(map(self._askers.is_own, frames())):
                names = parameter.envvar
                self._declared([names] if type(names) is str else [*names])
            return real(parameter, context)

        wrap(module.Parameter, "resolve_envvar_value", find)


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    """The code and its comprehensions, but not the functions that it defines."""
    yield code
    for each in code.co_consts:
        if isinstance(each, CodeType) and each.co_name.startswith("<"):
            yield from _with_inner(each)


def _is_calling(frame: FrameType, name: str) -> bool:
    within = itertools.takewhile(lambda each: each is not frame, frames())
    return any(each.f_code.co_name == name for each in within)


def _only_pops(frame: FrameType) -> bool:
    """Whether the frame is calling `os.environ.pop`, and will not use what that returns."""
    if not _is_calling(frame, "pop"):
        return False
    import dis

    later = (each for each in dis.get_instructions(frame.f_code) if each.offset > frame.f_lasti)
    return next(later).opname in _DROPS_A_VALUE
