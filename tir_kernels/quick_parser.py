"""Makes TVMScript expand `T.inline` functions several times as fast, with the same result.

For each expansion, TVM finds its parser through `inspect.getouterframes`. That looks up the source
of every frame, and for each evaluated expression searches all loaded modules in vain.
"""

import inspect
import traceback
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

from tvm.script.parser.core.parser import ScriptMacro


def _find_parser(_macro: ScriptMacro) -> Any:
    scopes = (frame.f_globals for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return next(filter(None, (scope.get(ScriptMacro.parser_object_name) for scope in scopes)))


def quick_parser() -> AbstractContextManager[Any]:
    return mock.patch.object(ScriptMacro, "_find_parser_def", _find_parser)
