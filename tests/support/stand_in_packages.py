"""Stand-ins for packages that an engine imports and that its layers never call."""

import importlib.abc
import importlib.machinery
import sys
from unittest import mock


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, packages):
        self._packages = packages

    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] in self._packages:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return mock.MagicMock(name=spec.name, __spec__=spec, __path__=[])

    def exec_module(self, module):
        pass


def stand_in_for(*packages):
    """Those that are installed stay as they are. It returns the others."""
    missing = {name for name in packages if importlib.machinery.PathFinder.find_spec(name) is None}
    sys.meta_path.append(_Finder(missing))
    return missing
