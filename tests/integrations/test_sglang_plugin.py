"""How the plugin gets into SGLang, and what it refuses at start-up."""

import argparse
import pickle
import re
from pathlib import Path

import pytest

from fp8moe.integrations import sglang as plugin
from sglang_layers import WRITERS, ServerArgs, engine, quant_config, server_arguments, utils

hooks = pytest.importorskip("fp8moe.integrations.sglang.hooks")


def test_the_entry_point_names_register():
    project = (Path(__file__).parents[2] / "pyproject.toml").read_text()
    group = pytest.importorskip("sglang.srt.plugins").GENERAL_PLUGINS_GROUP
    assert f'[project.entry-points."{group}"]\nfp8moe = "{plugin.__name__}:{plugin.register.__name__}"' in project


def test_the_command_line_takes_the_flag():
    ServerArgs.add_cli_args(parser := argparse.ArgumentParser())
    assert parser.parse_args(["--model-path", "dummy", *plugin.FLAG.split()]).moe_runner_backend == "fp8moe"


def test_the_runner_is_none_of_sglangs_and_can_be_pickled():
    with engine():
        runner = utils.get_moe_runner_backend()
    questions = [name for cls in type(runner).__mro__ for name in vars(cls) if name.startswith("is_")]
    assert "is_triton" in questions and not any(getattr(runner, name)() for name in questions)
    assert pickle.loads(pickle.dumps(runner)).value == "fp8moe"


@pytest.mark.parametrize(("writer", "without"), [("modelopt_fp8", 89), ("minimax", 100), ("block", 80)])
def test_the_flag_gets_fp8_checkpoints_past_the_capability_check_on_ampere(writer, without):
    for runner, expected in (("fp8moe", 80), ("auto", without)):
        with engine(moe_runner_backend=runner):
            assert quant_config(WRITERS[writer]).get_min_capability() == expected


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("enable_lora", True), ("cpu_offload_gb", 1), ("offload_group_size", 2), ("kt_weight_path", "experts")],
        *[("elastic_ep_backend", "mooncake"), ("enable_single_batch_overlap", True), ("dwdp_size", 2)],
        *[("moe_a2a_backend", "megamoe"), ("load_format", "sharded_state"), ("weight_cache_mode", "client")],
        ("deepep_dispatcher_output_dtype", "nvfp4"),
    ],
)
def test_unsupported_features_are_refused_by_name(name, value):
    arguments = server_arguments(**{name: value})
    with pytest.raises(ValueError, match=f"fp8moe does not support --{name.replace('_', '-')}"):
        arguments.check_server_args()


@pytest.mark.parametrize(("options", "named"), [({"tiles": 1}, "got 'tiles'"), ({"backend": "sm70"}, "got 'sm70'")])
def test_bad_options_are_refused_at_start_up(options, named):
    with pytest.raises(ValueError, match=named):
        server_arguments(options).check_server_args()


@pytest.mark.parametrize("flag", ["moe_runner_backend", "speculative_moe_runner_backend"])
def test_a_hook_that_fails_stops_only_an_engine_that_asked_for_fp8moe(monkeypatch, flag):
    checked = []
    monkeypatch.setattr(ServerArgs, "check_server_args", lambda arguments: checked.append(arguments))
    monkeypatch.delattr(hooks.loader, "_initialize_model")
    monkeypatch.setattr(hooks, "add_runner_name", lambda: pytest.fail("SGLang's workers must not know the name"))
    plugin.register.__wrapped__()
    with pytest.raises(
        RuntimeError, match=rf"tested with SGLang {re.escape(plugin.TESTED_VERSIONS)}.*_initialize_model"
    ):
        server_arguments(**{"moe_runner_backend": "auto", flag: "fp8moe"}).check_server_args()
    (others := server_arguments(moe_runner_backend="auto")).check_server_args()
    assert checked == [others]
