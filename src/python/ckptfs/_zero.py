"""DeepSpeed's ZeRO-3 keeps a parameter's values elsewhere, and leaves it an empty tensor."""

from __future__ import annotations

import gc
import itertools
import sys
from collections.abc import Iterable
from typing import Any


def refuse_partitioned(empty: dict[str, Any], objects: Iterable[Any]) -> None:
    """Refuses any of the empty tensors that is such a parameter, or was detached from one."""
    torch = sys.modules["torch"]
    modules = (it.parameters() for it in objects if isinstance(it, torch.nn.Module))
    # A state dict that the caller made has no link to the parameters but their storage.
    everything = gc.get_objects() if "deepspeed" in sys.modules else ()
    partitioned = {
        it.untyped_storage()
        for it in itertools.chain(empty.values(), *modules, everything)
        if issubclass(type(it), torch.nn.Parameter) and getattr(it, "ds_numel", 0) > it.numel()
    }
    for name, tensor in empty.items():
        if tensor.untyped_storage() in partitioned:
            raise ValueError(
                f"tensor {name!r}: ZeRO-3 has partitioned it and left it empty; save inside "
                "deepspeed.zero.GatheredParameters, or use the engine's save_checkpoint()"
            )
