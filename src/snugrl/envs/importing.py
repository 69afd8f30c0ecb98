"""Makes `import` take a run's own modules from the text that the run holds, wherever the files have gone."""

from __future__ import annotations

import importlib
import linecache
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType

from snugrl.config.local_modules import is_installed, is_local
from snugrl.config.references import Source
from snugrl.envs.tracebacks import user_traceback
from snugrl.errors import InputError


class SourceLoader(SourceFileLoader):
    """Runs a module from its stored text. `importlib.resources` and `pkgutil` still find the data files beside it."""

    def __init__(self, name: str, source: Source) -> None:
        super().__init__(name, str(source.file))
        self.source = source

    def exec_module(self, module: ModuleType) -> None:
        file, text = str(self.source.file), self.source.text
        module.__file__ = file
        # So that a traceback quotes the lines that ran.
        linecache.cache[file] = (len(text), None, text.decode(errors="replace").splitlines(keepends=True), file)
        exec(compile(text, file, "exec", dont_inherit=True), vars(module))


class _Finder(MetaPathFinder):
    """The import hook that finds the run's own modules."""

    def __init__(self) -> None:
        self.modules: dict[str, Source] = {}
        self.packages: dict[str, Path] = {}
        """The folder of each, whether or not it has an __init__.py."""
        self.served: set[str] = set()
        self.appended: list[str] = []
        self.original_path: set[str] = set()
        """What `sys.path` held before the user's code ran."""
        self.skipped: list[str] = []
        """The names that it has left to the other finders."""
        self.reported, self.serving = 0, False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        source, folder = self.modules.get(name), self.packages.get(name)
        if (not source and not folder) or self._is_shadowed(name, source.file if source else folder):
            self.skipped.append(name)
            return None
        self.served.add(name)
        loader = SourceLoader(name, source) if source else None
        spec = ModuleSpec(name, loader, origin=loader.path if loader else None)
        if folder:
            # A package with no __init__.py may go on in other places.
            other = None if source else PathFinder.find_spec(name, path)
            more = other.submodule_search_locations if other and not other.origin else None
            spec.submodule_search_locations = list(dict.fromkeys([str(folder), *(more or ())]))
        return spec

    def _is_shadowed(self, name: str, ours: Path | None) -> bool:
        """Code that has put a folder on `sys.path` gets the module that it finds there."""
        if parent := name.rpartition(".")[0]:
            return parent in self.skipped and parent not in self.served
        added = [entry for entry in sys.path if entry not in self.original_path and entry not in self.appended]
        found_spec = PathFinder.find_spec(name, added) if added else None
        if not found_spec or not found_spec.origin or Path(found_spec.origin).resolve() == ours:
            return False
        return getattr(PathFinder.find_spec(name), "origin", None) == found_spec.origin


_finder = _Finder()


def serve(sources: Sequence[Source]) -> None:
    """From now on their modules are imported from these."""
    _finder.modules |= {name: source for source in sources for name in source.modules}
    for source in sources:
        for name in source.modules:
            folder, package = source.file.parent, name
            if source.file.name != "__init__.py":
                package = name.rpartition(".")[0]
            while package:
                _finder.packages[package] = folder
                folder, package = folder.parent, package.rpartition(".")[0]
    # With supervise=false this process outlives a run, and modules hold on to the ones that they imported.
    if any(_is_outdated(sys.modules.get(name), source) for source in sources for name in source.modules):
        _drop_served()
    _place(first=True)


def unload() -> None:
    """For a process that goes on to another run. The user's modules run again, so none of their state carries over."""
    _drop_served()
    _finder.reported = 0
    for name in read_imported():
        del sys.modules[name]
    _finder.skipped, _finder.reported = [], 0


def _drop_served() -> None:
    while _finder.served:
        sys.modules.pop(_finder.served.pop(), None)


def _is_outdated(module: ModuleType | None, source: Source) -> bool:
    loader = getattr(module, "__loader__", None)
    return isinstance(loader, SourceLoader) and (loader.source.text, loader.source.file) != (source.text, source.file)


def run_file(name: str, source: Source) -> ModuleType:
    """The file as a module of this name. It is run again only once it, or a module of the run, has changed."""
    if name in sys.modules and not _is_outdated(sys.modules[name], source):
        return sys.modules[name]
    module = sys.modules[name] = ModuleType(name)
    module.__loader__ = loader = SourceLoader(name, source)
    _finder.served.add(name)
    try:
        loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


@contextmanager
def pickled_by_value() -> Iterator[None]:
    """A process that an env spawns, as AsyncVectorEnv may, cannot import the run's modules. It gets their code."""
    with ExitStack() as stack:
        for name in _finder.served & sys.modules.keys():
            import cloudpickle

            if name not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(sys.modules[name])
                stack.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
        yield


def import_module(name: str) -> ModuleType:
    """Imports an installed module, or one in the working directory."""
    if name not in sys.modules and not is_installed(name):
        search_also(Path.cwd())
    try:
        return importlib.import_module(name)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            message = f"There is no module {name!r}. Install it, or name a file: file.py:name."
            raise InputError(message, code="module_not_found") from None
        raise InputError(f"Importing {name} failed.\n{user_traceback(error)}", code="import_failed") from error


def search_also(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
        _finder.appended.append(str(folder))


@contextmanager
def imports_restored() -> Iterator[None]:
    """For the caller's own process. Afterwards a run's modules only stand in for ones that cannot be found."""
    before, outer = len(_finder.appended), is_serving() and (_finder.modules, _finder.packages)
    try:
        yield
    finally:
        while len(_finder.appended) > before:
            with suppress(ValueError):
                sys.path.remove(_finder.appended.pop())
        if outer:  # As when an opponent loads a policy in the trainer.
            _finder.modules, _finder.packages = _finder.modules | outer[0], _finder.packages | outer[1]
        elif _finder in sys.meta_path:
            _place(first=False)


def is_serving() -> bool:
    return _finder.serving


def forget() -> None:
    _finder.modules, _finder.packages = {}, {}
    if not is_serving():
        _finder.original_path, _finder.skipped, _finder.reported = set(sys.path), [], 0


def read_imported() -> dict[str, Source]:
    """The user's modules that this process has imported from the disk since the last call, by name."""
    names = [name for name in _finder.skipped[_finder.reported :] if name in sys.modules]
    _finder.reported = len(_finder.skipped)
    files = {name: str(getattr(sys.modules[name], "__dict__", {}).get("__file__")) for name in names}
    found = {}
    for name, file in ((name, Path(file).resolve()) for name, file in files.items() if file.endswith(".py")):
        if is_local(name, file):
            with suppress(OSError):
                found[name] = Source(file.read_bytes(), file)
    return found


def _place(*, first: bool) -> None:
    _finder.serving = first
    others = [finder for finder in sys.meta_path if finder is not _finder]
    sys.meta_path[:] = [_finder, *others] if first else [*others, _finder]
