"""Loads models with SGLang's default loader and with ours. See ranks.main()."""

import sglang_cpu  # noqa: F401  # isort: skip

import contextlib
from unittest import mock

import sglang.srt.models.registry  # noqa: F401 (it imports every model: once, before the forks)
import torch
from ranks import digests, main, poison
from sglang.srt.configs.device_config import DeviceConfig
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.distributed import parallel_state
from sglang.srt.layers.dp_attention import initialize_dp_attention
from sglang.srt.layers.moe import initialize_moe_config
from sglang.srt.model_loader.loader import DefaultModelLoader
from sglang.srt.plugins import load_plugins
from sglang.srt.runtime_context import SpawnRanks, get_spec, publish
from sglang.srt.server_args import ServerArgs

SMALL = {"device": "cpu", "host": "127.0.0.1", "attention_backend": "triton"}
SMALL |= {"skip_tokenizer_init": True, "disable_radix_cache": True}
GLOO_ALONE = dict.fromkeys(("use_pynccl", "use_custom_allreduce", "use_message_queue_broadcaster"))
CPU = torch.device("cpu")


@contextlib.contextmanager
def as_a_worker_starts(recorders):
    """SGLang's workers are new processes, which call the plug-in with the environment they get."""
    from ckptfs import _engine, _plugins

    names = "_get_weights_iterator", "_get_all_weights", "load_weights_only"
    methods = {it: vars(DefaultModelLoader)[it] for it in names}
    with (
        mock.patch.multiple(DefaultModelLoader, **methods),
        mock.patch("sglang.srt.arg_groups.resolution_hooks._HOOKS", {}),
        mock.patch.object(_engine, "summary", recorders.append),
    ):
        _plugins.register_sglang()
        yield


def load(rank, store, source, reload=None, **arguments):
    args = ServerArgs(model_path=source, **SMALL | arguments)
    publish(args, role="weight_cache_daemon", ranks=SpawnRanks(world_rank=rank, gpu_id=rank))
    draft = get_spec().speculative_draft_model_path
    config, recorders = ModelConfig.from_server_args(args, draft, is_draft_model=bool(draft)), []
    if not torch.distributed.is_initialized():
        ranks = args.tp_size * args.pp_size
        parallel_state.init_distributed_environment(ranks, rank, store, rank, "gloo")
        parallel_state.initialize_model_parallel()
        initialize_dp_attention(args)
        initialize_moe_config()
    with as_a_worker_starts(recorders):
        loader = DefaultModelLoader(LoadConfig())
        torch.manual_seed(0)
        model = loader.construct_model(model_config=config, device_config=DeviceConfig("cpu"))
        poison(model)
        loader.load_weights_only(model, loader._get_all_weights(config, model), CPU)
        result = {"loaded": digests(model)}
        for recorder in recorders:
            result |= {"bytes": recorder.report.bytes, "eager": recorder.eager_bytes}
        try:
            loader.postprocess_weights(model, CPU)
        except Exception as error:
            return result | {"unprocessed": repr(error)}
        result["processed"] = digests(model)
        if reload:
            config.model_path = reload
            loader.load_weights_and_postprocess(model, loader._get_all_weights(config, model), CPU)
            result["reloaded"] = digests(model)
            for recorder in recorders[1:]:
                result["reread"] = recorder.report.disk_bytes + recorder.report.page_cache_bytes
    return result


def attempt(rank, store, theirs, ours, **shared):
    return {
        "theirs": load(rank, store, **shared | theirs),
        "ours": load(rank, store, load_format="ckptfs", **shared | ours),
    }


def make_group(*args, **kwargs):
    group(*args, **kwargs | GLOO_ALONE)


group, parallel_state.GroupCoordinator.__init__ = (
    parallel_state.GroupCoordinator.__init__,
    make_group,
)
load_plugins()
main(attempt)
