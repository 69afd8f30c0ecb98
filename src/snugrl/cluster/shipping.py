"""Takes the user's files to a node, with the modules beside them that they import."""

from __future__ import annotations

import pickle
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from modulefinder import ModuleFinder
from pathlib import Path
from typing import Any

from snugrl.config.references import Reference, UserCode
from snugrl.config.settings import EnvSettings
from snugrl.heartbeat import Heartbeat

Files = dict[Path, dict[str, bytes]]
"""By the folder that imports start from, and then by the path inside it."""


class _Finder(ModuleFinder):
    """Also follows imports into folders that have no __init__.py, on which ModuleFinder fails."""

    def find_module(self, name: str, path: Any, parent: Any = None) -> Any:
        try:
            return super().find_module(name, path, parent)
        except AttributeError:
            return None, next(str(Path(root, name)) for root in path or self.path if Path(root, name).is_dir()), None

    def load_module(self, fqname: str, fp: Any, pathname: str, file_info: Any) -> Any:
        if file_info is not None:
            return super().load_module(fqname, fp, pathname, file_info)
        module: Any = self.add_module(fqname)
        module.__path__ = [pathname]
        return module


def _files_of(settings: EnvSettings, code: UserCode) -> Files:
    files: Files = {}
    for name in settings.code_names:
        reference = Reference.parse(name)
        root = reference.file.parent if reference else Path.cwd()
        finder, found = _Finder([str(root)]), files.setdefault(root, {})
        # What cannot be read is left for the worker to report, with the user's traceback.
        with suppress(OSError, ImportError, SyntaxError, ValueError):
            if reference:
                source = code.copies.get(str(reference.file), reference.file)
                found[reference.file.name] = source.read_bytes()
                finder.run_script(str(source))
            elif ":" in name:
                finder.import_hook(name.rpartition(":")[0])
        for module in finder.modules.values():
            if (file := getattr(module, "__file__", None)) and Path(file).is_relative_to(root):
                found[str(Path(file).relative_to(root))] = Path(file).read_bytes()
    return files


@dataclass(frozen=True)
class Shipped:
    """A service with the user's files, packed so that a relay need not import what it does."""

    service: bytes
    files: Files

    @classmethod
    def of(cls, service: object, settings: EnvSettings, code: UserCode) -> Shipped:
        return cls(pickle.dumps(service), _files_of(settings, code))

    @contextmanager
    def open(self, beat: Heartbeat, shown: Any) -> Iterator[Any]:
        with tempfile.TemporaryDirectory(prefix="snugrl-") as scratch:
            copies = {}
            for number, (root, contents) in enumerate(self.files.items()):
                sys.path.insert(0, str(folder := Path(scratch, str(number))))
                for name, content in contents.items():
                    copies[str(root / name)] = copy = folder / name
                    copy.parent.mkdir(parents=True, exist_ok=True)
                    copy.write_bytes(content)
            service = pickle.loads(self.service)
            if hasattr(service, "code"):  # A sweep's runs have copies in their folders.
                service = replace(service, code=replace(service.code, copies=copies))
            with service.open(beat, shown) as served:
                yield served
