"""A Saver whose folder is in a bucket."""

import ckptfs
import numpy as np


def test_steps_are_kept_found_and_removed(minio, s3):
    weight, bucket = np.zeros(3 << 20, "f4"), s3.removeprefix("s3://")
    minio.client.put_object(Bucket=bucket, Key="a run/step 1/mine.txt", Body=b"")
    minio.client.put_object(Bucket=bucket, Key="a run/log.txt", Body=b"")
    for steps in (1, 2), (3, 4, 4):  # as by a job that is restarted
        with ckptfs.Saver(f"{s3}/a run", keep=2) as saver:
            assert (saver.latest() is None) == (1 in steps)
            for step in steps:
                weight[:] = step
                saver.save({"w": weight}, f"step {step}")
                weight[:] = -1
    assert np.all(ckptfs.open(saver.latest())["w"].numpy() == 4)
    keys = [it["Key"] for it in minio.client.list_objects_v2(Bucket=bucket)["Contents"]]
    folders = [key.split("/")[1] for key in keys]
    assert folders == ["log.txt", "step 1", *["step 3"] * 3, *["step 4"] * 3]
