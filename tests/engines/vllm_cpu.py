"""Lets vLLM's CUDA wheel build and load models on a CPU, for which it has no compiled kernels."""

import os

os.environ.update(VLLM_TARGET_DEVICE="cpu", CUDA_VISIBLE_DEVICES="", VLLM_CPU_CI_ENV="1")

import torch
import vllm._cpu_ops
from vllm.model_executor.layers.fused_moe.experts import cpu_moe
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


def quantize(output, values, scale, *_):
    output.copy_((values.float() / scale).clamp(-448, 448))


def quantize_and_scale(output, values, scale):
    quantize(output, values, scale.copy_(values.abs().max().float() / 448))


torch.ops._C.static_scaled_fp8_quant = quantize
torch.ops._C.dynamic_scaled_fp8_quant = quantize_and_scale
# These would reorder a weight for a kernel. The rest of the processing is vLLM's own.
torch.ops._C.prepack_moe_weight = lambda weight, output, _: output.copy_(weight)
torch.ops._C.convert_weight_packed = torch.clone
cpu_moe.CPUUnquantizedExperts.output_alignment = 1  # the trainers' models are tiny
vllm._cpu_ops._supports_cpu_fp8_w8a16 = True


def use_amx(supported):
    """FP8 layers can be made only with AMX, and with it others call kernels to repack weights."""
    torch.cpu._is_amx_tile_supported = lambda: supported


use_amx(False)
torch.cpu._is_avx512_bf16_supported = lambda: False
