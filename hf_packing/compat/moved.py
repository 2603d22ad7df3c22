"""The import paths of format version 1. Pickles and programs name them, so they lead to where the code is now."""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

_PACKAGE = "hf_packing."
MOVED = {
    "errors": "core.errors",
    "hub": "io.hub",
    "hub.check": "io.hub.check",
    "hub.load": "io.hub.load",
    "hub.push": "io.hub.push",
    "images": "transforms.resize",
    "on_ray": "io.on_ray",
    "on_ray.job": "io.on_ray.job",
    "parallel": "io.parallel",
    "training.architecture": "training.isolation.architecture",
    "training.packed_collator": "training.collators.packed",
    "training.padding_collator": "training.collators.padding",
    "training.seq2seq": "training.stored_pairs",
}


class _OldPaths(MetaPathFinder, Loader):
    """Imports on demand, since some of the modules need torch."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name.startswith(_PACKAGE) and name.removeprefix(_PACKAGE) in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(_PACKAGE + MOVED[module.__name__.removeprefix(_PACKAGE)])


def keep_old_paths() -> None:
    sys.meta_path.insert(0, _OldPaths())
