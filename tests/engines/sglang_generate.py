"""Runs the whole engine: sglang_generate.py SERVE_COMMAND [UPDATE_CODE]"""

import sglang_cpu  # noqa: F401  # isort: skip

import json
import shlex
import sys

SMALL = """--device cpu --host 127.0.0.1 --attention-backend torch_native --sampling-backend pytorch
    --grammar-backend none --mem-fraction-static 0.5 --max-total-tokens 256 --context-length 64
    --max-running-requests 1 --disable-overlap-schedule --log-level error"""


def complete(engine):
    output = engine.generate("The capital of France is", {"temperature": 0, "max_new_tokens": 4})
    print("answer", json.dumps(output["text"]), flush=True)


if __name__ == "__main__":  # the workers import this file too
    import sglang
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import prepare_server_args

    load_plugins()  # as `sglang serve` does before it parses
    words = [*shlex.split(sys.argv[1])[2:], *SMALL.split()]
    engine = sglang.Engine(server_args=prepare_server_args(words))
    try:
        complete(engine)
        for update in sys.argv[2:]:
            while not engine.flush_cache().success:  # the answer can come before it is idle
                pass
            updated, message, *_ = eval(update, {"engine": engine})
            assert updated, message
            complete(engine)
    finally:
        engine.shutdown()
