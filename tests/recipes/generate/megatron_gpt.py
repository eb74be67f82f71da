"""Usage: torchrun --nproc-per-node TP megatron_gpt.py MODEL_TYPE [VARIANT...], in a new folder.

The variants are tied, interleaved (rotary pairs) and mixed (a dense layer, then one of experts).
"""

import argparse
import contextlib
import os
import sys
import types

import cases
import torch
import torch.distributed as dist

PADDED_VOCAB = 36


def use_the_cpu():
    from megatron.core import tensor_parallel
    from megatron.core.models.common.embeddings import rotary_pos_embedding
    from megatron.core.tensor_parallel import random
    from megatron.core.transformer.moe import moe_utils, token_dispatcher

    torch.cuda.current_device, torch.cuda.synchronize = lambda: "cpu", lambda *_: None
    torch.Tensor.cuda = lambda tensor, *_, **__: tensor
    moe_utils.te_general_gemm = None
    token_dispatcher.MoEAlltoAllTokenDispatcher._maybe_dtoh_and_synchronize = lambda *args: args[-1]
    tracker = types.SimpleNamespace(fork=lambda *_: contextlib.nullcontext())
    tensor_parallel.get_cuda_rng_tracker = random.get_cuda_rng_tracker = lambda: tracker
    stream = types.SimpleNamespace(
        wait_stream=id, record_event=lambda: None, synchronize=lambda: None
    )
    torch.cuda.Stream = type("Stream", (), {"__new__": lambda *_: stream})
    torch.cuda.current_stream = lambda *_: stream
    torch.cuda.stream = contextlib.nullcontext
    torch.cuda.is_current_stream_capturing = lambda: False
    cpu_only = {**vars(torch), "device": lambda *_: torch.device("cpu")}
    rotary_pos_embedding.torch = types.SimpleNamespace(**cpu_only)


def main(kind, *variants):
    os.environ["TORCH_CUDA_ARCH_LIST"] = "9.0"  # an import tries to compile, and may fail
    from megatron.core import dist_checkpointing, parallel_state
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
    from megatron.core.transformer import TransformerConfig

    use_the_cpu()
    dist.init_process_group("gloo")
    ways, tied = dist.get_world_size(), "tied" in variants
    parallel_state.initialize_model_parallel(ways)
    args = {
        "num_attention_heads": cases.HEADS,
        "num_query_groups": cases.GROUPS,
        "rotary_interleaved": "interleaved" in variants,
    }
    experts = {
        "num_moe_experts": cases.EXPERTS,
        "moe_ffn_hidden_size": cases.FFN,
        "moe_router_topk": 2,
        "moe_layer_freq": [0, 1] if "mixed" in variants else 1,
    }
    config = TransformerConfig(
        **args,
        **(experts if kind == "qwen3_moe" else {}),
        num_layers=cases.LAYERS,
        hidden_size=cases.HIDDEN,
        kv_channels=cases.HEAD_DIM[kind],
        ffn_hidden_size=cases.FFN,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=False,
        normalization="RMSNorm",
        qk_layernorm=kind != "llama",
        use_cpu_initialization=True,
        tensor_model_parallel_size=ways,
    )
    model = GPTModel(
        config,
        get_gpt_decoder_block_spec(config, use_transformer_engine=False, normalization="RMSNorm"),
        vocab_size=PADDED_VOCAB,
        max_sequence_length=16,
        position_embedding_type="rope",
        rotary_base=cases.THETA,
        share_embeddings_and_output_weights=tied,
        parallel_output=False,
    ).eval()
    cases.randomize(model)
    for parameter in model.parameters():  # so that the ranks' parts differ
        if getattr(parameter, "tensor_model_parallel", False):
            parameter.data.copy_(parameter.data.roll(dist.get_rank(), -1))
    count = len(cases.TOKENS)
    future = torch.ones(1, 1, count, count, dtype=torch.bool).triu(1)
    with torch.no_grad():
        logits = model(cases.TOKENS[None], torch.arange(count)[None], future)[0, :, : cases.VOCAB]
    settings = {"mlp_only_layers": [0]} if "mixed" in variants else {}
    cases.describe(
        kind, logits, rms_norm_eps=config.layernorm_epsilon, tie_word_embeddings=tied, **settings
    )
    os.makedirs("step-1", exist_ok=True)
    state = {
        "model": model.sharded_state_dict(),
        "iteration": 1,
        "args": argparse.Namespace(**args),
    }
    dist_checkpointing.save(state, "step-1")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
