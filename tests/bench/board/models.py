"""The models: real shapes, filled with seeded normal values so that any process can check them."""

import dataclasses
import functools
import math

import torch


@dataclasses.dataclass
class Model:
    shapes: dict
    stored: torch.dtype = torch.bfloat16  # loads are always into BF16
    savers: int = 8  # the ranks that saved it as DCP
    saved_dim: int = 0
    loaded_dim: int | None = None  # None for Megatron's split

    @functools.cached_property
    def nbytes(self):
        return sum(map(math.prod, self.shapes.values())) * self.stored.itemsize

    def values(self, device):
        generator = torch.Generator(device).manual_seed(0)
        for name, shape in self.shapes.items():
            yield name, torch.randn(shape, generator=generator, device=device, dtype=self.stored)

    def split_dim(self, name):
        if self.loaded_dim is not None:
            return self.loaded_dim
        if len(self.shapes[name]) == 2:
            return 1 if "o_proj" in name or "down_proj" in name else 0
        return None

    @property
    def split_rules(self):
        """The same split, for the command's --split."""
        if self.loaded_dim is not None:
            return [f"*={self.loaded_dim}"]
        rows = ["*[qkv]_proj*=0", "*gate_proj*=0", "*up_proj*=0", "embed*=0", "lm_head*=0"]
        return ["*o_proj*=1", "*down_proj*=1", *rows]

    def boxes(self, rank, ways):
        return {
            name: box(shape, self.split_dim(name), rank, ways)
            for name, shape in self.shapes.items()
        }

    def bytes_to_read(self, scene):
        """The least that a load must read from a row-major file, which is read in whole rows."""
        if scene.together or scene.ways == 1:
            return self.nbytes
        boxes = self.boxes(scene.ranks[0], scene.ways)
        if "tiled" not in scene.format:
            boxes = {n: b[:1] + box(self.shapes[n][1:], None, 0, 1) for n, b in boxes.items()}
        return sum(math.prod(extent(index)) for index in boxes.values()) * self.stored.itemsize


def box(shape, dim, rank, ways):
    """The index of one rank's part, cut as DTensor's Shard cuts it."""
    index = [slice(0, n) for n in shape]
    if dim is not None:
        step = -(-shape[dim] // ways)
        index[dim] = slice(min(rank * step, shape[dim]), min((rank + 1) * step, shape[dim]))
    return tuple(index)


def corner(index):
    return torch.Size(term.start for term in index)


def extent(index):
    return torch.Size(term.stop - term.start for term in index)


def transformer(widths, layers, experts=0):
    hidden, ffn, kv, vocab = widths
    shapes = {"embed.weight": (vocab, hidden), "lm_head.weight": (vocab, hidden)}
    for i in range(layers):
        for name, rows in ("q", hidden), ("k", kv), ("v", kv), ("o", hidden):
            shapes[f"layers.{i}.{name}_proj.weight"] = (rows, hidden)
        for mlp in [f"experts.{e}" for e in range(experts)] or ["mlp"]:
            shapes[f"layers.{i}.{mlp}.gate_proj.weight"] = (ffn, hidden)
            shapes[f"layers.{i}.{mlp}.up_proj.weight"] = (ffn, hidden)
            shapes[f"layers.{i}.{mlp}.down_proj.weight"] = (hidden, ffn)
        shapes[f"layers.{i}.norm1.weight"] = shapes[f"layers.{i}.norm2.weight"] = (hidden,)
    return shapes


def copies(count, *shape):
    return {f"layers.{i}.weight": shape for i in range(count)}


def all_models(layers, tiny):
    """`layers` is Llama's depth, 32 in full; the other deep models shrink in step with it."""

    def narrow(*widths):
        return [width // 64 if tiny else width for width in widths]

    def scaled(count):
        return max(count * layers // 32, 1)

    llama = narrow(4096, 14336, 1024, 128256)
    convolutions = copies(scaled(64), *narrow(1024, 1024), 3, 3)
    return {
        "llama": Model(transformer(llama, layers)),
        "llama-f32": Model(transformer(llama, layers), stored=torch.float32),
        "moe": Model(transformer(narrow(2048, 768, 512, 151936), scaled(8), *narrow(128))),
        "small": Model(transformer((192, 512, 64, 2560), 4)),
        "many": Model(copies(*narrow(100_000), 16, 16)),
        "huge": Model(copies(1, *narrow(scaled(100_000), 100_000))),
        "columns": Model(
            copies(scaled(16), *narrow(4096, 16384)), savers=narrow(512)[0], saved_dim=1
        ),
        "conv": Model(convolutions, saved_dim=1, loaded_dim=2),
        "odd": Model(transformer(llama, scaled(4)), savers=7),
    }
