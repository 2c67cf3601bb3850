"""What the engine's arguments mean for fp8moe: its options, and the features that it refuses."""

import json
from typing import Any

from sglang.srt.arg_groups.overrides import resolved_view
from sglang.srt.runtime_context import get_server_args

from fp8moe.integrations.serving.options import check_users_options
from fp8moe.integrations.sglang import FLAG, NAME

_ALL_TO_ALL = (None, "none", "deepep", "mooncake", "nixl")
_TOKEN_DTYPES = ("auto", "bf16", "fp8")
# These copy another process's parameters, or make the parameters again.
_LOADERS_OF_PARAMETERS = (
    "sharded_state",
    "presharded",
    "remote",
    "remote_instance",
    "ipc_cache",
    "layered",
    "flash_rl",
)
_REFUSED_SWITCHES = (
    *("enable_lora", "lora_paths", "cpu_offload_gb", "kt_weight_path", "enable_paged_experts"),
    *("elastic_ep_backend", "enable_elastic_expert_backup", "enable_single_batch_overlap", "enable_nvidia_megakernel"),
)


def current() -> Any:
    """This worker's arguments, with what SGLang has derived from them."""
    return resolved_view(get_server_args())


def prepare_options() -> dict[str, Any]:
    arguments = current()
    return {"batch_invariant": bool(arguments.enable_deterministic_inference), **_users_options(arguments)}


def loads_dummy_weights() -> bool:
    arguments = current()
    return "dummy" in (arguments.load_format, arguments.speculative_draft_load_format)


def check_engine(given: Any) -> None:
    arguments = resolved_view(given)
    _users_options(arguments)
    is_refused = {
        **{name: bool(getattr(arguments, name, None)) for name in _REFUSED_SWITCHES},
        "offload_group_size": arguments.offload_group_size > 0,
        "dwdp_size": arguments.dwdp_size > 1,
        "weight_cache_mode": arguments.weight_cache_mode != "off",
        "load_format": arguments.load_format in _LOADERS_OF_PARAMETERS,
        "moe_a2a_backend": arguments.moe_a2a_backend not in _ALL_TO_ALL,
        "deepep_dispatcher_output_dtype": arguments.deepep_dispatcher_output_dtype not in _TOKEN_DTYPES,
    }
    if refused := [_as_flag(name, getattr(arguments, name)) for name, is_used in is_refused.items() if is_used]:
        raise ValueError(f"fp8moe does not support {' or '.join(refused)}; drop that, or {FLAG}")


def _users_options(arguments: Any) -> dict[str, Any]:
    """SGLang has no flag for a plugin's options. This one takes any key, and reaches every worker."""
    given = json.loads(arguments.json_model_override_args).get(NAME, {})
    return check_users_options(f"{NAME} in --json-model-override-args", given)


def _as_flag(name: str, value: object) -> str:
    return f"--{name.replace('_', '-')}{f' {value}' if isinstance(value, str) else ''}"
