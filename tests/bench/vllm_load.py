#!/usr/bin/env python3
"""Times vLLM's load_weights on a GPU, with each load format, and compares every parameter.

Needs vLLM, the installed ckptfs plug-in, and the loaders of peers.txt. tp4 is one rank of four,
alone on its GPU. The row wake-warm loads into memory that vLLM's sleep mode has given up and mapped
again.
"""

import contextlib
import gc
import importlib
import json
import os
import tempfile
from unittest import mock

import common
import llms
import torch
from llms import DEVICE

os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", VLLM_HOST_IP="127.0.0.1")
os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", HF_HUB_OFFLINE="1")
os.environ.update(AWS_EC2_METADATA_DISABLED="true", VLLM_LOGGING_LEVEL="ERROR")

SLOW = 1.5  # a load that takes more seconds is not repeated
WAYS = {"tp4": 4}
PACK = "ckptfs, compressed pack"

# Each load format with the settings that suit a warm or a cold page cache.
PEERS = {
    "warm": [
        "instanttensor INSTANTTENSOR_BACKEND=MMAP",
        "instanttensor INSTANTTENSOR_BACKEND=BUFFERED",
        "fastsafetensors FASTSAFETENSORS_ODIRECT=0",
        "runai_streamer RUNAI_STREAMER_FS_STRATEGY=sync_buffered",
    ],
    "cold": ["instanttensor", "fastsafetensors", "runai_streamer"],
}
# Beside the default loader, and beside the best other load format.
TARGETS = {
    ("llama-warm", "ckptfs"): (5, 1),
    ("llama-warm", PACK): (None, 1.7),
    ("moe-warm", "ckptfs"): (None, 2),
    ("tp4-warm", "ckptfs"): (None, 3),
}


@contextlib.contextmanager
def built(folder, ways):
    """The model with empty parameters, and its config."""
    from vllm import distributed
    from vllm.config import set_current_vllm_config
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils.torch_utils import set_default_torch_dtype

    small = {"skip_tokenizer_init": True, "enforce_eager": True, "max_model_len": 128}
    small |= {"attention_backend": "TRITON_ATTN", "moe_backend": "triton"}
    config = EngineArgs(str(folder), **small).create_engine_config()
    with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16):
        if not torch.distributed.is_initialized():
            store = f"file://{tempfile.mkdtemp(dir=os.environ['XDG_CACHE_HOME'])}/store"
            backend = "nccl" if DEVICE == "cuda" else "gloo"
            distributed.init_distributed_environment(1, 0, store, 0, backend)
        distributed.destroy_model_parallel()  # the groups depend on the model
        distributed.initialize_model_parallel(1)
        rank = {"world_size": ways, "rank_in_group": ways // 2}
        with mock.patch.multiple(distributed.get_tp_group(), **rank):
            with torch.device(DEVICE):
                model = initialize_model(vllm_config=config)
            yield model, config.model_config


def load(model, model_config, who, source):
    from vllm.config import LoadConfig
    from vllm.model_executor.model_loader import get_model_loader

    load_format, *settings = who.split(",")[0].split()
    loader = get_model_loader(LoadConfig(load_format=load_format, use_tqdm_on_load=False))
    with (
        mock.patch.dict(os.environ, dict(it.split("=") for it in settings)),
        mock.patch.object(model_config, "model", str(source)),
    ):
        loader.load_weights(model, model_config)
    llms.synchronize()


def python_alone(model, folder):
    """vLLM's own code, on tensors that are there already and with copies that do nothing."""
    shapes = llms.shapes_of(json.loads((folder / "config.json").read_text()))
    tensors = [(key, torch.empty(shapes[key], dtype=torch.bfloat16)) for key in sorted(shapes)]
    with mock.patch.object(torch.Tensor, "copy_", lambda self, _: self):
        return common.call_timed(lambda: model.load_weights(iter(tensors)))


class Contest:
    """The first to load must be the default loader: all others are compared with it."""

    def __init__(self, bench, row, model, model_config, allocator):
        self.bench, self.row, self.allocator = bench, row, allocator
        self.model, self.model_config, self.expected = model, model_config, None

    def run(self, who, source, watching):
        if self.allocator:
            self.allocator.sleep(offload_tags=())
            self.allocator.wake_up()
        parameters = [it.data.zero_() for it in self.model.parameters()]
        if self.row.endswith("cold"):
            common.make_cold(source)
        llms.synchronize()
        with watching:
            run = common.call_timed(lambda: load(self.model, self.model_config, who, source))
        if self.row.endswith("cold"):
            llms.require_cold(run, source, WAYS.get(self.row[:-5], 1))
        self.expected = self.expected or [it.clone() for it in parameters]
        assert all(map(torch.equal, self.expected, parameters)), f"{who} is wrong"
        return run

    def time(self, who, source):
        """The first run also measures memory. It counts only if it is slow or cold."""
        if self.row.endswith("warm"):
            common.make_warm(source)
        gc.collect()
        figures, unwatched = {}, contextlib.nullcontext()
        runs = [first := self.run(who, source, llms.gpu_peak(figures))]
        if self.row.endswith("warm") and first.seconds < SLOW:
            runs = [self.run(who, source, unwatched) for _ in range(self.bench.repeat)]
        figures |= {"peak_bytes": first.peak_bytes, "first": first.seconds}
        return self.bench.record(f"vllm-{self.row}", who[:44], runs, **figures)


def measure(bench, row):
    (name, cache), shown = row.split("-"), f"vllm-{row}"
    folder, allocator = bench.folder / ("moe" if name == "moe" else "llama"), None
    with contextlib.ExitStack() as stack:
        if name == "wake":
            from vllm.device_allocator.cumem import CuMemAllocator

            allocator = CuMemAllocator.get_instance()
        with allocator.use_memory_pool("weights") if allocator else contextlib.nullcontext():
            model, model_config = stack.enter_context(built(folder, WAYS.get(name, 1)))
        contest = Contest(bench, row, model, model_config, allocator)
        theirs, ours = [contest.time("auto", folder)], {"ckptfs": contest.time("ckptfs", folder)}
        if name != "moe":
            ours[PACK] = contest.time(PACK, folder.with_suffix(".pack"))
        for who in PEERS[cache] if DEVICE == "cuda" and not allocator else ():
            try:
                theirs.append(contest.time(who, folder))
            except Exception as error:
                bench.failed(shown, who, repr(error)[:200])
        if row == "moe-warm":
            runs = [python_alone(model, folder).seconds for _ in range(bench.repeat)]
            bench.record(shown, "vLLM's Python, with no copies", runs)
    for who, seconds in ours.items():
        default, best = TARGETS.get((row, who), (None, None))
        bench.judge(shown, f"{who}: beside the default", theirs[0] / seconds, at_least=default)
        bench.judge(shown, f"{who}: beside the best", min(theirs) / seconds, at_least=best)


def import_all():
    """So that no load pays for an import, and vLLM starts no process to inspect a class."""
    from vllm import ModelRegistry
    from vllm.model_executor.models import llama, qwen3_moe

    for cls in llama.LlamaForCausalLM, qwen3_moe.Qwen3MoeForCausalLM:
        ModelRegistry.register_model(cls.__name__, cls)
    for name in "ckptfs._vllm", "instanttensor", "fastsafetensors", "runai_model_streamer":
        importlib.import_module(name)


if __name__ == "__main__":
    args = llms.options(__doc__, ["llama", "moe", "tp4"])
    with llms.benchmark(args) as results:
        import_all()
        for given in args.rows:
            measure(results, given)
        torch.distributed.destroy_process_group()  # before its store's folder goes
