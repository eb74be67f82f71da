"""A save without collectives leaves each rank entries of its own."""

import pytest
from formats.test_overwrite import save_as_rank


@pytest.mark.torch
@pytest.mark.filterwarnings("ignore:Detected an existing checkpoint")
def test_each_rank_reads_its_own_values_and_scalars(tmp_path):
    import ckptfs.dcp
    import torch
    from torch.distributed.checkpoint import DefaultLoadPlanner

    for rank in range(2):
        state = {"w": torch.ones(2), "position": 100 + rank, "seed": torch.tensor(7 + rank)}
        save_as_rank(tmp_path, rank, state)
    for rank in range(2):
        state = {"w": torch.zeros(2), "position": 0, "seed": torch.tensor(0)}
        reader, planner = ckptfs.dcp.Reader(tmp_path), DefaultLoadPlanner()
        metadata = reader.read_metadata()
        planner.set_up_planner(state, metadata)
        reader.set_up_storage_reader(metadata, not rank, rank=rank)
        reader.read_data(planner.create_local_plan(), planner).wait()
        assert state.pop("w").tolist() == [1, 1]
        assert state == {"position": 100 + rank, "seed": 7 + rank}
