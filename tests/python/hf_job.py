"""Two gloo ranks load the models in a folder with tensor parallelism: hf_job.py FOLDER."""

import multiprocessing
import os
import sys
from datetime import timedelta
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent))

import ckptfs
import torch
import torch.distributed as dist
import transformers.models.llama.modeling_llama
import transformers.models.qwen3_moe.modeling_qwen3_moe
from python.hf_models import assert_same_model
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig


def run_rank(rank, folder):
    torch.set_num_threads(1)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", timedelta(seconds=120), 2, rank)
    for kind, experts in ("llama", False), ("qwen3_moe", False), ("qwen3_moe", True):

        def parallel(experts=experts):
            if not experts:
                return {"tp_plan": "auto"}
            return {"distributed_config": DistributedConfig(tp_size=2, enable_expert_parallel=True)}

        want = AutoModelForCausalLM.from_pretrained(folder / kind, **parallel())
        assert any(isinstance(it, DTensor) for it in want.parameters())
        for source in folder / kind, folder / f"{kind}.pack":
            assert_same_model(
                ckptfs.from_pretrained(AutoModelForCausalLM, source, **parallel()), want
            )
        got = AutoModelForCausalLM.from_pretrained(folder / kind, **parallel())
        with torch.no_grad():
            for parameter in got.parameters():
                parameter.zero_()
        ckptfs.load_into(got, folder / kind)
        assert_same_model(got, want)
    dist.barrier()


if __name__ == "__main__":
    os.environ.update(GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")
    transformers.logging.disable_progress_bar()
    fork = multiprocessing.get_context("fork")
    workers = [fork.Process(target=run_rank, args=(rank, Path(sys.argv[1]))) for rank in range(2)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    print(*(worker.exitcode for worker in workers))
