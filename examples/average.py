"""Average checkpoints of any size and format, one tensor at a time.

python average.py average.safetensors run/step7 run/step8 run/step9
"""

import sys

import ckptfs


def averaged(steps):
    for name, last in steps[-1].items():
        if last.torch_dtype.is_floating_point:
            total = sum(step[name].torch().double() for step in steps)
            yield name, (total / len(steps)).to(last.torch_dtype)
        else:
            yield name, last


ckptfs.save(averaged([ckptfs.open(path) for path in sys.argv[2:]]), sys.argv[1])
