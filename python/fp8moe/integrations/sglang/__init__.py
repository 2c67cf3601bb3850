"""The SGLang plugin. SGLang calls `register` in each of its processes, whether or not fp8moe is asked for."""

import functools
from collections.abc import Callable
from typing import Any

NAME = "fp8moe"
FLAG = f"--moe-runner-backend {NAME}"
TESTED_VERSIONS = "0.5.17 and 1.0.1"


@functools.cache
def register() -> None:
    """Makes `--moe-runner-backend fp8moe` known. It can be called again, and does not touch CUDA.

    SGLang only logs what a plugin raises. So a failure is kept for the engines that ask for fp8moe, and the runner's
    name is the last thing to be added: without it, SGLang's workers stop by themselves.
    """
    from sglang.srt import server_args

    server_args.add_moe_runner_backend_choices([NAME])
    server_args.add_mxfp8_moe_runner_backend_choices([NAME])
    try:
        from fp8moe.integrations.sglang import hooks

        hooks.install()
        hooks.add_runner_name()
    except Exception as error:
        wrap(server_args.ServerArgs, "check_server_args", functools.partial(_refuse, error))


def wrap(owner: Any, name: str, hook: Callable[..., Any]) -> None:
    """Calls go to `hook`, with the original first. Unlike SGLang's registry of hooks, this raises if it cannot."""
    found = getattr(owner, name)
    is_class_method = getattr(found, "__self__", None) is owner
    original = found.__func__ if is_class_method else found

    @functools.wraps(original)
    def wrapper(*arguments: Any, **options: Any) -> Any:
        return hook(original, *arguments, **options)

    setattr(owner, name, classmethod(wrapper) if is_class_method else wrapper)


def is_named_in(arguments: Any) -> bool:
    return NAME in (arguments.moe_runner_backend, arguments.speculative_moe_runner_backend)


def _refuse(cause: Exception, check: Callable[[Any], None], arguments: Any) -> None:
    from sglang import __version__

    if is_named_in(arguments):
        message = f"fp8moe was tested with SGLang {TESTED_VERSIONS}, and cannot use {__version__}: {cause!r}"
        raise RuntimeError(message) from cause
    check(arguments)
