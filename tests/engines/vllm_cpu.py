"""Lets vLLM's CUDA wheel build and load models on a CPU, for which it has no compiled kernels."""

import os

os.environ.update(VLLM_TARGET_DEVICE="cpu", CUDA_VISIBLE_DEVICES="", VLLM_CPU_CI_ENV="1")

import torch
import vllm._cpu_ops
from vllm.model_executor.models import registry
from vllm.platforms import current_platform

COMMUNICATOR = "vllm.distributed.device_communicators.base_device_communicator"
# Layers look these up when they are made, and call them only in a forward pass.
KERNELS = "gelu_new gelu_fast gelu_quick gelu_and_mul gelu_tanh_and_mul silu_and_mul"

for kernel in (*KERNELS.split(), "fp8_scaled_mm_cpu"):
    setattr(torch.ops._C, kernel, None)
torch.ops._C.init_cpu_memory_env = lambda *_: None
type(current_platform).get_device_communicator_cls = classmethod(
    lambda _: f"{COMMUNICATOR}.DeviceCommunicatorBase"
)
registry._run_in_subprocess = lambda function: function()  # or each model imports vLLM anew


def allow_fp8_layers():
    torch.cpu._is_amx_tile_supported = lambda: True
    vllm._cpu_ops._supports_cpu_fp8_w8a16 = True
