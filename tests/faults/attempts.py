"""A load that may fail, but only cleanly."""

import contextlib

from gpu.harness import Load, Refused, lay_out


class Attempt:
    """Sets up its buffers first, so that faults can be switched on for the library alone."""

    def __init__(self, client, pieces, allocators):
        self.client, self.pieces = client, pieces
        self.places = [lay_out(client, pieces, allocator=kind) for kind in allocators]

    def run(self, path, **options):
        self.client.open(path, **options)
        load = Load(self.client)
        for buffer, offsets in self.places:
            load.add(self.pieces, buffer, offsets)
        return load.run()

    def survive(self, faults, path, **options):
        """Under the context `faults`, requires the right bytes or an error; returns the error."""
        failure = None
        with faults:
            try:
                self.run(path, **options)
            except Refused as refusal:
                failure = refusal
        for buffer, _ in self.places:
            if failure:
                buffer.check_guards()
            else:
                buffer.check()
            buffer.wipe()
        self.client("close")
        return failure

    def succeed(self, path, **options):
        failure = self.survive(contextlib.nullcontext(), path, **options)
        assert not failure, failure


@contextlib.contextmanager
def existing(switch):
    switch.touch()
    try:
        yield
    finally:
        switch.unlink()
