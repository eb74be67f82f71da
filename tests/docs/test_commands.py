"""The reference pages about the command."""

from pathlib import Path

import pytest
import torch.distributed.checkpoint as dcp
from python.helpers import assert_same, raw
from python.hf_models import assert_same_model
from transformers import AutoModelForCausalLM

from docs import props


@pytest.mark.page("docs/commands.md")
def test_commands(page):
    props.save_pretrained("base-model")
    props.save_run("run")
    first = props.save_run("again", steps=[1]).cpu()

    assert page.run("ckptfs ls run").endswith("\n1\n")
    assert Path("part.bin").read_bytes() == raw(first.lm_head.weight.chunk(4, dim=1)[1])

    page.run("--assets base-model")
    assert_same_model(AutoModelForCausalLM.from_pretrained("out"), first)

    page.run("ckptfs diff", status={"run/step2": 1})
    page.shell("rm -r out")
    page.run("--format dcp")
    state = {"model": props.model(seed=1).state_dict(), "step": 0}
    dcp.load(state, checkpoint_id="out", no_dist=True)
    assert_same(state, {"model": first.state_dict(), "step": 1})
