"""The dtype option leaves alone what a cast would damage."""

import math

import pytest
from formats.craft import manifest, raw_safetensors

SIZES = {"U32": 4, "F64": 8, "F32": 4, "I32": 4, "I64": 8, "F16": 2, "BF16": 2}
# Names, dtypes and shapes as each library stores a layer. A star marks what is to be cast.
LAYOUTS = {
    "fp8": "l.weight F8_E4M3 8,8; l.weight_scale_inv F32 2,2; l.input_scale F32 1; *l.bias F32 8",
    "gptq": "l.qweight I32 1,8; l.qzeros I32 1,1; l.scales F16 1,8; l.g_idx I32 8; *l.bias F16 8",
    "bitsandbytes 4": "l.weight U8 32,1; l.weight.absmax U8 2; l.weight.quant_map F32 16; "
    "l.weight.nested_absmax F32 2; l.weight.nested_quant_map F32 256",
    "bitsandbytes as floats": "l.weight F32 8,1; l.weight.absmax F32 2; l.weight.quant_map F32 16",
    "bitsandbytes 8": "l.weight I8 8,8; l.SCB F32 8; l.weight_format U8",
    "8-bit adam": "s.0.state1 U8 64; s.0.absmax1 F32 2; s.0.qmap1 F32 256; *s.1.state1 F32 4",
    "compressed-tensors": "a.l.weight_packed I32 8,1; a.l.weight_scale F32 8,1; "
    "a.l.weight_shape I64 2; a.k_scale F32 2,1,1; a.v_scale F32 1; *a.sinks F32 2",
    "modelopt": "l.weight U8 8,4; l.weight_scale F8_E4M3 8,1; l.weight_scale_2 F32; "
    "l.pre_quant_scale F32 8; *m.weight F32 8,8; m.weight_quantizer._amax F32 8,1",
    "mxfp4": "e.down_proj_blocks U8 2,8,1,16; e.down_proj_scales U8 2,8,1; *e.down_bias F32 2,8",
    "quanto": "l.weight._data I8 8,8; l.weight._scale F32 8,1; l.weight._shift F32 8,1",
    "hqq": "l.W_q U8 4,8; l.scale F16 8,1; l.zero F16 8,1",
    "mlx": "l.weight U32 8,1; l.scales F16 8,1; l.biases F16 8,1",
    "aqlm": "l.codes I8 8,1,1; l.codebooks F16 1,4,1,8; l.scales F16 8,1,1,1",
    "one layer": "w I8 8,8; w_scale F32 8; *other F32 8",
    "counters": "s.0.step F32; s.1.step F32 1; tokens F64; *s.0.exp_avg F32 8",
    "a rank's own": "l.weight I8 8,8; l.input_scale@rank0 F32 2; *l.bias@rank0 F32 8",
    "no scales": "*norm.scale F32 8; *layer_scale F32 8; *scale_shift_table F32 2,8; "
    "*head.bias F32 1; *bn.running_mean F32 8; bn.num_batches_tracked I64; "
    "a.index I64 4,4; *a.table F32 4,4; job.rng U8 64; *job.w F32 8",
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_only_weights_are_cast(tmp_path, layout):
    header, want, at = {}, {}, 0
    for entry in [*LAYOUTS[layout].split("; "), "*norm.weight F32 8"]:
        name, dtype, *dims = entry.split()
        shape = [int(dim) for dim in ",".join(dims).split(",") if dim]
        size = math.prod(shape) * SIZES.get(dtype, 1)
        header[name.lstrip("*")] = {"dtype": dtype, "shape": shape, "data_offsets": [at, at + size]}
        want[name.lstrip("*")] = "BF16" if name[0] == "*" else dtype
        at += size
    (file := tmp_path / "model.safetensors").write_bytes(raw_safetensors(header, bytes(at)))
    shown = manifest(file, "--dtype=bf16")["tensors"]
    assert {name: tensor["dtype"] for name, tensor in shown.items()} == want
