"""io=gds when libcufile is missing or fails."""

import errno

import pytest
from gpu.harness import Client, Load, Refused, Way, cufile_environment, whole


@pytest.mark.parametrize("fault", ["refuse_files", "failed_reads", "short_reads"])
def test_the_usual_road_takes_over(model, fault):
    with Client({**cufile_environment(), "FAKE_CUFILE": fault}) as client:
        client.open(model.path, io="gds")
        assert Load(client, whole(model)).verify().ways == Way.LOCAL


@pytest.mark.parametrize("loadable", [False, True])
def test_no_working_library_is_a_clear_error(model, tmp_path, loadable):
    env = {**cufile_environment(), "FAKE_CUFILE": "no_start"}
    if not loadable:
        (tmp_path / "libcufile.so.0").touch()
        env["LD_LIBRARY_PATH"] = f"{tmp_path}:{env['LD_LIBRARY_PATH']}"
    with Client(env) as client:
        client.open(model.path, io="gds")
        with pytest.raises(Refused, match=r"io=gds.*libcufile") as refusal:
            Load(client, whole(model)).run()
        assert refusal.value.errno == errno.ENOTSUP
