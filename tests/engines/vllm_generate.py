"""Runs the whole engine, its Triton kernels interpreted.

vllm_generate.py HUB_ID SERVE_COMMAND PACK RELOAD_CODE
"""

import os

os.environ.update(TRITON_INTERPRET="1", VLLM_ENABLE_V1_MULTIPROCESSING="0")

import vllm_cpu  # isort: skip

import json
import multiprocessing
import shlex
import sys
import tempfile

import httpx2
import torch
import vllm
from ranks import digests, side_by_side
from vllm.entrypoints.cli.main import main
from vllm.v1.attention.backends.registry import AttentionBackendEnum

PROMPT = "The capital of France is"
SMALL = {"dtype": "float32", "max_model_len": 64, "max_num_seqs": 1}
SMALL |= {"max_num_batched_tokens": 64, "block_size": 16, "kv_cache_memory_bytes": 32 << 20}
SMALL |= {"compilation_config": {"custom_ops": ["none"]}}
SMALL |= {"kernel_config": {"enable_jit_warmup": False}}


def erase(llm):
    """To what a deep sleep leaves."""
    llm.apply_model(lambda model: [it.data.zero_() for it in model.parameters()] and None)


def offline(load_format, source, reload=None):
    plain = {"enforce_eager": True, "enable_prefix_caching": False}
    llm = vllm.LLM(source, load_format=load_format, **plain, **SMALL)

    def complete(count):
        greedy = vllm.SamplingParams(temperature=0, max_tokens=count)
        return llm.generate(PROMPT, greedy, use_tqdm=False)[0].outputs[0].token_ids

    answer = {"tokens": complete(2), "weights": llm.apply_model(digests)}
    answer["text"] = llm.get_tokenizer().decode(answer["tokens"])
    if reload:
        erase(llm)
        llm.collective_rpc("reload_weights")
        answer["woken"] = {"tokens": complete(1), "weights": llm.apply_model(digests)}
        erase(llm)
        exec(reload, {"llm": llm})
        answer["reloaded"] = llm.apply_model(digests)
    return answer


def served(command):
    words = shlex.split(command)
    with tempfile.TemporaryDirectory() as folder:
        sys.argv = [*words, "--uds", f"{folder}/socket"]
        sys.argv += ["--enforce-eager", "--no-enable-prefix-caching"]
        for key, value in SMALL.items():
            sys.argv += [f"--{key.replace('_', '-')}", json.dumps(value).strip('"')]
        (server := multiprocessing.Process(target=main)).start()
        client = httpx2.Client(transport=httpx2.HTTPTransport(uds=f"{folder}/socket"), timeout=None)
        request = {"model": words[2], "prompt": PROMPT, "max_tokens": 2, "temperature": 0}
        try:
            while server.is_alive():
                try:
                    reply = client.post("http://localhost/v1/completions", json=request)
                except httpx2.ConnectError:
                    server.join(0.5)
                else:
                    return {"text": reply.raise_for_status().json()["choices"][0]["text"]}
        finally:
            server.terminate()
            server.join()


attention = AttentionBackendEnum.TRITON_ATTN.get_path()
type(vllm_cpu.current_platform).get_attn_backend_cls = classmethod(lambda *_, **__: attention)
torch.cuda.get_device_capability = lambda *_: (9, 0)

if __name__ == "__main__":  # the server's engine imports this file too
    hub, command, pack, reload = sys.argv[1:]
    for calls in (
        [(offline, "auto", hub), (offline, "ckptfs", hub)],
        [(served, command), (offline, "ckptfs", pack, reload)],
    ):
        for answer in side_by_side(lambda function, *args: function(*args), calls):
            print("answer", json.dumps(answer))
