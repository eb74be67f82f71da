"""DeepSpeed's steps in a bucket, where their files lie in folders of their own."""

import pytest
from support import ROOT, run


@pytest.mark.parametrize(
    ("case", "source"),
    [("z2-w5-round-robin", ""), ("z3-w3-universal", ""), ("trainer-z3-w2", "/checkpoint-2")],
)
def test_a_step_in_a_bucket(minio, s3, case, source):
    folder = ROOT / "tests/deepspeed/fixtures" / case
    url = minio.upload(folder / "run", f"{s3}/run") + source
    run("diff", "--recipe=auto", url, folder / "expected.safetensors")
    run("verify", url)
