"""Loads models with vLLM's default loader and with ours. See ranks.main()."""

import vllm_cpu  # isort: skip

import contextlib
from unittest import mock

import torch
from ranks import digests, main, poison
from vllm.config import set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.engine.arg_utils import EngineArgs
from vllm.entrypoints.cli.serve import make_arg_parser
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.reload import finalize_layerwise_processing
from vllm.model_executor.model_loader.reload.inplace import reload_weights
from vllm.model_executor.model_loader.utils import initialize_model, process_weights_after_loading
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.utils.torch_utils import set_default_torch_dtype

SMALL = {"skip_tokenizer_init": True, "enforce_eager": True, "max_model_len": 128}
SMALL |= {"enable_prefix_caching": False}


def parsed(command):
    """The arguments that `vllm serve` makes of its words."""
    args = make_arg_parser(FlexibleArgumentParser()).parse_args(command[2:])
    vars(args).update(SMALL, model=args.model_tag)
    return EngineArgs.from_cli_args(args)


def load(rank, store, source, command=None, reload=None, sleeps=True, **arguments):
    given = parsed(command) if command else EngineArgs(source, **SMALL, **arguments)
    config = given.create_engine_config()
    model_config, parallel = config.model_config, config.parallel_config
    if config.speculative_config:
        model_config = config.speculative_config.draft_model_config
    with set_current_vllm_config(config), set_default_torch_dtype(model_config.dtype):
        if not torch.distributed.is_initialized():
            init_distributed_environment(parallel.world_size, rank, store, rank, "gloo")
            initialize_model_parallel(
                parallel.tensor_parallel_size, parallel.pipeline_parallel_size
            )
        config.model_config = model_config
        torch.manual_seed(0)
        vllm_cpu.use_amx(True)
        with torch.device("cpu"):
            model = initialize_model(vllm_config=config, model_config=model_config)
        vllm_cpu.use_amx(False)
        poison(model)
        loader = get_model_loader(config.load_config)
        loader.load_weights(model, model_config)
        result = {"loaded": digests(model), "name": model_config.served_model_name}
        if hasattr(loader, "report"):
            result |= {"bytes": loader.report.bytes, "eager": loader.eager_bytes}
        if arguments.get("quantization"):
            finalize_layerwise_processing(model, model_config)
        try:
            process_weights_after_loading(model, model_config, torch.device("cpu"))
        except Exception as error:
            return result | {"unprocessed": repr(error)}
        result["processed"] = digests(model)
        if reload:
            if sleeps:
                poison(model)  # as a deep sleep may leave it
            with mock.patch("ckptfs._engine.summary") as summary:
                reload_weights(config, model, None, reload, True)
            for (recorder,), _ in summary.call_args_list:
                result["reread"] = recorder.report.disk_bytes + recorder.report.page_cache_bytes
            result["reloaded"] = digests(model)
        return result


def attempt(rank, store, theirs, ours, cwd=".", **shared):
    with contextlib.chdir(cwd):
        return {
            "theirs": load(rank, store, **shared | theirs),
            "ours": load(rank, store, load_format="ckptfs", **shared | ours),
        }


main(attempt)
