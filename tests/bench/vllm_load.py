#!/usr/bin/env python3
"""Times vLLM's load_weights on a GPU, with each load format, and compares every parameter.

Needs vLLM, the installed ckptfs plug-in, and the loaders of peers.txt. A row is a model (llama,
moe, tp4 or pack) followed by -warm or -cold. tp4 is one rank of four, alone on its GPU.
"""

import concurrent.futures
import contextlib
import gc
import json
import math
import multiprocessing
import os
import subprocess
import tempfile
import threading
from pathlib import Path
from unittest import mock

import common
import torch

os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", VLLM_HOST_IP="127.0.0.1")
os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", HF_HUB_OFFLINE="1")
os.environ.update(AWS_EC2_METADATA_DISABLED="true", VLLM_LOGGING_LEVEL="ERROR")

DEVICE = "cuda" if torch.cuda.device_count() else "cpu"
SHARD = 2 << 30
SLOW = 1.5  # a load that takes more seconds is not repeated
ROWS = [f"{it}-{cache}" for cache in ("warm", "cold") for it in ("moe", "llama", "tp4", "pack")]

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
TARGETS = {"llama-warm": (5, 1), "moe-warm": (None, 2), "tp4-warm": (None, 3)}
TARGETS |= {"pack-warm": (None, 1.7)}


def config_of(name, tiny):
    """Llama-3-8B, and 8 layers of Qwen3-30B-A3B."""
    config = {"dtype": "bfloat16", "num_attention_heads": 32, "head_dim": 128}
    if name == "llama":
        config |= {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
        config |= {"hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128256}
        config |= {"num_hidden_layers": 32, "num_key_value_heads": 8}
    else:
        config |= {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"]}
        config |= {"hidden_size": 2048, "moe_intermediate_size": 768, "vocab_size": 151936}
        config |= {"num_hidden_layers": 8, "num_key_value_heads": 4, "num_experts": 128}
    return {k: v // 32 if tiny and k.endswith("_size") else v for k, v in config.items()}


def shapes_of(config):
    hidden, head, experts = config["hidden_size"], config["head_dim"], config.get("num_experts", 0)
    q, kv = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    ffn = config.get("moe_intermediate_size") or config["intermediate_size"]
    layer = {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
    layer |= {f"self_attn.{x}_proj": (n, hidden) for x, n in (("q", q), ("k", kv), ("v", kv))}
    layer["self_attn.o_proj"] = hidden, q
    for mlp in [f"mlp.experts.{e}" for e in range(experts)] or ["mlp"]:
        layer |= {f"{mlp}.gate_proj": (ffn, hidden), f"{mlp}.up_proj": (ffn, hidden)}
        layer[f"{mlp}.down_proj"] = hidden, ffn
    if experts:
        layer |= {"mlp.gate": (experts, hidden)} | {f"self_attn.{x}_norm": (head,) for x in "qk"}
    shapes = {"model.embed_tokens": (config["vocab_size"], hidden)}
    for i in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{i}.{name}": shape for name, shape in layer.items()}
    shapes |= {"model.norm": (hidden,), "lm_head": (config["vocab_size"], hidden)}
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def write_models(folder, names, tiny):
    from safetensors.torch import save_file

    def write(path, shapes):
        values = {
            k: torch.randn(it, dtype=torch.bfloat16, device=DEVICE) for k, it in shapes.items()
        }
        save_file({k: it.mul_(0.02).cpu() for k, it in values.items()}, path, {"format": "pt"})

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        jobs = []
        for name in {"moe" if it == "moe" else "llama" for it in names}:
            config, shards, size = config_of(name, tiny), {}, 0
            (folder / name).mkdir()
            (folder / name / "config.json").write_text(json.dumps(config))
            for key, shape in shapes_of(config).items():
                shards.setdefault(f"model-{size // SHARD}.safetensors", {})[key] = shape
                size += 2 * math.prod(shape)
            jobs += [pool.submit(write, folder / name / file, it) for file, it in shards.items()]
            index = {"weight_map": {key: file for file, it in shards.items() for key in it}}
            (folder / name / "model.safetensors.index.json").write_text(json.dumps(index))
        for job in jobs:
            job.result()
    if "pack" in names:
        command = [common.CKPTFS, "pack", "--compress", folder / "llama", folder / "llama.pack"]
        subprocess.run(command, check=True)
    os.sync()


def synchronize():
    if DEVICE == "cuda":
        torch.cuda.synchronize()


@contextlib.contextmanager
def built(folder, ways):
    """The model with empty parameters, and its config."""
    from vllm import distributed
    from vllm.config import set_current_vllm_config
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils.torch_utils import set_default_torch_dtype

    small = {"skip_tokenizer_init": True, "enforce_eager": True, "max_model_len": 128}
    if DEVICE == "cuda":
        small |= {"attention_backend": "TRITON_ATTN", "moe_backend": "triton"}
    config = EngineArgs(str(folder), **small).create_engine_config()
    with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16):
        if not torch.distributed.is_initialized():
            backend = "nccl" if DEVICE == "cuda" else "gloo"
            distributed.init_distributed_environment(1, 0, f"file://{folder}.store", 0, backend)
            distributed.initialize_model_parallel(1)
        rank = {"world_size": ways, "rank_in_group": ways // 2}
        with mock.patch.multiple(distributed.get_tp_group(), **rank):
            with torch.device(DEVICE):
                model = initialize_model(vllm_config=config)
            yield model, config.model_config


def load(model, model_config, who, source):
    from vllm.config import LoadConfig
    from vllm.model_executor.model_loader import get_model_loader

    load_format, *settings = who.split()
    loader = get_model_loader(LoadConfig(load_format=load_format, use_tqdm_on_load=False))
    with (
        mock.patch.dict(os.environ, dict(it.split("=") for it in settings)),
        mock.patch.object(model_config, "model", str(source)),
    ):
        loader.load_weights(model, model_config)
    synchronize()


def device_peak(function):
    """The most GPU memory that a call adds, whoever allocates it."""
    torch.cuda.empty_cache()
    free, done = [torch.cuda.mem_get_info()[0]], threading.Event()

    def watch():
        while not done.wait(0.005):
            free.append(torch.cuda.mem_get_info()[0])

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(watch)
        try:
            function()
        finally:
            done.set()
    return free[0] - min(free)


def python_alone(model, config):
    """vLLM's own code, on tensors that are there already and with copies that do nothing."""
    tensors = [(k, torch.empty(it, dtype=torch.bfloat16)) for k, it in shapes_of(config).items()]
    with mock.patch.object(torch.Tensor, "copy_", lambda self, _: self):
        return common.call_timed(lambda: model.load_weights(iter(sorted(tensors))))


class Contest:
    def __init__(self, bench, model, model_config):
        self.bench, self.model, self.model_config = bench, model, model_config
        self.expected = None

    def time(self, row, who, source):
        runs = []
        while len(runs) < self.bench.repeat and not (runs and runs[-1].seconds > SLOW):
            for parameter in self.model.parameters():
                parameter.data.zero_()
            if row.endswith("cold"):
                common.make_cold(source)
            synchronize()
            gc.collect()
            runs.append(common.call_timed(lambda: load(self.model, self.model_config, who, source)))
            self.expected = self.expected or [it.clone() for it in self.model.parameters()]
            assert all(map(torch.equal, self.expected, self.model.parameters())), f"{who} is wrong"
        return self.bench.record(row, who, runs, first=runs[0].seconds)

    def peers(self, row, source):
        """The times of the default loader, and of the best of all."""
        if row.endswith("warm"):
            common.make_warm(source)
        times = [self.time(row, "auto", source)]
        for who in PEERS[row[-4:]] if DEVICE == "cuda" else ():
            try:
                times.append(self.time(row, who, source))
            except Exception as error:
                self.bench.failed(row, who, repr(error)[:200])
        return times[0], min(times)

    def ours(self, row, source, theirs):
        if row.endswith("warm"):
            common.make_warm(source)
        seconds = self.time(row, "ckptfs", source)
        for what, time, target in zip(
            ("default", "best"), theirs, TARGETS.get(row, (None, None)), strict=True
        ):
            self.bench.judge(row, f"speed beside the {what}", time / seconds, at_least=target)
        if DEVICE == "cuda" and row.endswith("warm"):
            added = device_peak(lambda: load(self.model, self.model_config, "ckptfs", source))
            self.bench.judge(row, "GPU memory added", added / common.MIB, at_most=1024, unit="MiB")


def measure(bench, rows):
    for names, ways in (["moe"], 1), (["tp4"], 4), (["llama", "pack"], 1):
        if not (own := [row for row in rows if row[:-5] in names]):
            continue
        folder, theirs = bench.folder / ("moe" if "moe" in names else "llama"), {}
        with built(folder, ways) as (model, model_config):
            contest = Contest(bench, model, model_config)
            for row in own:
                if (cache := row[-4:]) not in theirs:
                    theirs[cache] = contest.peers(row, folder)
                contest.ours(row, folder.with_suffix(".pack" * ("pack" in row)), theirs[cache])
            if "moe" in names:
                runs = [python_alone(model, config_of("moe", bench.tiny)) for _ in range(3)]
                bench.record("moe-warm", "vLLM's Python, with no copies", runs)
        del model, contest


def main():
    parser = common.common_options(__doc__)
    parser.add_argument("rows", nargs="*", default=ROWS)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="ckptfs-bench-", dir=args.dir) as name:
        folder, names = Path(name).resolve(), {row[:-5] for row in args.rows}
        spawn = multiprocessing.get_context("spawn")
        with concurrent.futures.ProcessPoolExecutor(1, spawn) as pool:
            written = pool.submit(write_models, folder, names, args.tiny)
            # Meanwhile, and in this process: vLLM would start another to inspect each class.
            from vllm import ModelRegistry
            from vllm.model_executor.models import llama, qwen3_moe

            for cls in llama.LlamaForCausalLM, qwen3_moe.Qwen3MoeForCausalLM:
                ModelRegistry.register_model(cls.__name__, cls)
            written.result()
        measure(common.Bench(args, folder), args.rows)


if __name__ == "__main__":
    main()
