"""The models that vllm_load.py and pretrained.py load."""

import contextlib
import json
import math
import multiprocessing
import os
import subprocess
import tempfile
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import common
import torch

DEVICE = "cuda" if torch.cuda.device_count() else "cpu"
SHARD = 2 << 30


def configs(args):
    """Some layers of Llama-3-8B, and of Qwen3-30B-A3B."""
    tiny, layers = args.tiny, common.depth(args)
    llama = {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
    llama |= {"hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128256}
    llama |= {"num_hidden_layers": layers, "num_key_value_heads": 8}
    moe = {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"]}
    moe |= {"hidden_size": 2048, "moe_intermediate_size": 768, "vocab_size": 151936}
    moe |= {"num_hidden_layers": max(layers // 4, 1), "num_key_value_heads": 4, "num_experts": 128}
    both = {"dtype": "bfloat16", "num_attention_heads": 32, "head_dim": 128}
    return {
        name: both | {k: v // 8 if tiny and k.endswith("_size") else v for k, v in own.items()}
        for name, own in (("llama", llama), ("moe", moe))
    }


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


def write(folder, configs):
    """Each model as safetensors shards, and Llama also as a compressed pack."""
    from safetensors.torch import save_file

    def write_shard(path, shapes):
        values = {}
        for key, shape in shapes.items():
            values[key] = torch.randn(shape, dtype=torch.bfloat16, device=DEVICE).mul_(0.02).cpu()
        save_file(values, path, {"format": "pt"})
        with path.open("rb") as file:
            os.fdatasync(file.fileno())

    def write_model(name, config):
        (path := folder / name).mkdir(parents=True)
        shards, size = {}, 0
        for key, shape in shapes_of(config).items():
            shards.setdefault(path / f"model-{size // SHARD}.safetensors", {})[key] = shape
            size += 2 * math.prod(shape)
        (path / "config.json").write_text(json.dumps(config))
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(write_shard, shards, shards.values()))
        index = {key: file.name for file, it in shards.items() for key in it}
        text = json.dumps({"metadata": {}, "weight_map": index})
        (path / "model.safetensors.index.json").write_text(text)
        if name == "llama":
            subprocess.run([common.CKPTFS, "pack", "--compress", path, f"{path}.pack"], check=True)

    with ThreadPoolExecutor() as pool:
        list(pool.map(write_model, configs, configs.values()))


def options(description, models):
    parser = common.common_options(description)
    warm = [f"{it}-warm" for it in models]
    parser.add_argument("rows", nargs="*", default=warm, help=f"{' '.join(warm)}, or with -cold")
    parser.add_argument("--models", type=Path, help="a folder that keeps the models between runs")
    return parser.parse_args()


@contextlib.contextmanager
def benchmark(args):
    """Yields a Bench whose folder has the models."""
    with tempfile.TemporaryDirectory(prefix="ckptfs-bench-", dir=args.dir) as name:
        os.environ["XDG_CACHE_HOME"] = name
        folder = (args.models or Path(name, "models")).resolve()
        if not folder.exists():
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                pool.submit(write, folder, configs(args)).result()
        yield common.Bench(args, folder)


def require_cold(run, source, ways=1):
    """Pages that a loader has left mapped stay in the page cache, so cold rows come first."""
    assert run.disk_bytes > 0.95 * common.size_of(source) / ways, f"{source} was not cold"


def synchronize():
    getattr(torch, DEVICE).synchronize()


@contextlib.contextmanager
def gpu_peak(figures):
    """Notes the most memory that a block adds on the whole device, whoever allocates it."""
    if DEVICE != "cuda":
        yield
        return
    torch.cuda.empty_cache()
    free, done = [torch.cuda.mem_get_info()[0]], threading.Event()

    def watch():
        while not done.wait(0.01):
            free.append(torch.cuda.mem_get_info()[0])

    with ThreadPoolExecutor(1) as pool:
        pool.submit(watch)
        try:
            yield
        finally:
            done.set()
    figures["gpu_bytes"] = free[0] - min(*free, torch.cuda.mem_get_info()[0])
