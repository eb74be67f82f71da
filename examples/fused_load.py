"""Load one tensor-parallel rank of a Llama-style model into fused qkv and gate_up weights.

python fused_load.py CHECKPOINT --rank 1 --ways 4
"""

import argparse

import ckptfs
import torch

FUSED = {
    "q_proj": ("qkv_proj", ["q_proj", "k_proj", "v_proj"]),
    "gate_proj": ("gate_up_proj", ["gate_proj", "up_proj"]),
}
SPLIT_ALONG = {"embed_tokens": 0, "lm_head": 0, "o_proj": 1, "down_proj": 1}


def parts_of(checkpoint, name, rank, ways):
    """The name of the rank's weight and the slices that it stacks; no slices if fused elsewhere."""
    layer = name.split(".")[-2]
    if layer in FUSED:
        fused, layers = FUSED[layer]
        parts = [checkpoint[name.replace(layer, it)].shard(rank, ways) for it in layers]
        return name.replace(layer, fused), parts
    if any(layer in layers for _, layers in FUSED.values()):
        return name, []
    tensor = checkpoint[name]
    if SPLIT_ALONG.get(layer, tensor.ndim) < tensor.ndim:
        tensor = tensor.shard(rank, ways, SPLIT_ALONG[layer])
    return name, [tensor]


def load_rank(path, rank, ways, device):
    weights, pairs = {}, []
    with ckptfs.open(path) as checkpoint:
        for stored in checkpoint:
            name, parts = parts_of(checkpoint, stored, rank, ways)
            if parts:
                rows = [len(part) for part in parts]
                shape = (sum(rows), *parts[0].shape[1:])
                weights[name] = torch.empty(shape, dtype=torch.bfloat16, device=device)
                pairs += zip(parts, weights[name].split(rows), strict=True)
        ckptfs.fill(pairs)
    return weights


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("--rank", type=int, default=0)
    parser.add_argument("--ways", type=int, default=2)
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    for name, weight in load_rank(args.checkpoint, args.rank, args.ways, device).items():
        print(name, list(weight.shape))
