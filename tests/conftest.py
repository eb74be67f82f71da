import contextlib
import itertools

import pytest
from support import mounted


@pytest.fixture
def mount(tmp_path_factory):
    """mount(source, *options) returns a mount point that lasts for the test."""
    folder, numbers = tmp_path_factory.mktemp("mounts"), itertools.count()
    with contextlib.ExitStack() as stack:

        def make(source, *options, **popen):
            point = folder / f"mount{next(numbers)}"
            stack.enter_context(mounted(source, point, *options, **popen))
            return point

        yield make
