"""Which work reaches the kernels, and what happens without them."""

import itertools

import pytest
from gpu.harness import Buffer, Client, Double, Load, Piece, Refused, Way, environment, whole
from gpu.models import cast


@pytest.mark.parametrize(
    ("switch", "way", "words"),
    [("no_kernels", Way.NO_KERNEL, "decoded on the CPU"), ("no_pin", Way.UNPINNED, "without pin")],
)
def test_the_processor_stands_in_and_the_report_says_so(weights, coded, switch, way, words):
    with Client(environment(**{switch: 1})) as client:
        client.open(coded)
        report = Load(client, whole(weights)).verify()
    assert report.ways == Way.LOCAL | way
    assert words in report.way


def test_what_the_kernels_take(weights, coded, state, tmp_path):
    array = weights.arrays["bf16"]
    with Client(environment(state)) as client:
        double = Double(state, client.process.pid)
        client.open(coded)
        Load(client, [Piece("bf16", array)]).verify()
        assert double.frames_decoded == -(-array.nbytes // 65536)
        client.open(weights.path)
        for piece, launched in [
            (Piece("bf16", array), False),
            (Piece("bf16", array, strides=[2, 2 * len(array)]), True),
            (Piece("bf16", cast(array, "BF16", "F32"), dtype="F32"), True),
        ]:
            before = double.launches
            Load(client, [piece]).verify()
            assert (double.launches > before + 1) == launched
        buffer = Buffer(client, array.nbytes)
        client("writer", tmp_path / "a.pack", 1)
        client("source", b"w", buffer.number, 0, "BF16", array.shape)
        client("finish")
        assert double.frames_encoded == array.nbytes // 65536
        client.reset()
        assert not double.modules


def test_any_call_of_the_driver_may_fail(weights, coded, state):
    with Client(environment(state)) as client:
        double = Double(state, client.process.pid)
        piece = Piece("bf16", weights.arrays["bf16"][:1050], (slice(0, 1050), slice(0, 4099)))
        for call in itertools.count(1):
            client.open(coded, threads=1)
            load = Load(client, [piece])
            double.fail_at = double.calls + call
            try:
                load.run()
                failed = False
            except Refused:
                failed = True
            reached, double.fail_at = double.calls >= double.fail_at, 0
            assert not double.in_flight
            load.buffers[0].check_guards() if failed else load.check()
            client.reset()
            if not reached:
                break
    assert call > 20
