"""Runs the whole engine: sglang_generate.py FORMAT MODEL [LATER_MODEL]"""

import sglang_cpu  # noqa: F401  # isort: skip

import json
import sys

SMALL = {"device": "cpu", "host": "127.0.0.1", "attention_backend": "torch_native"}
SMALL |= {"sampling_backend": "pytorch", "grammar_backend": "none", "mem_fraction_static": 0.5}
SMALL |= {"max_total_tokens": 256, "context_length": 64, "max_running_requests": 1}
SMALL |= {"disable_overlap_schedule": True}


def complete(engine):
    output = engine.generate("The capital of France is", {"temperature": 0, "max_new_tokens": 4})
    print("answer", json.dumps(output["text"]), flush=True)


if __name__ == "__main__":  # the workers import this file too
    import sglang

    engine = sglang.Engine(load_format=sys.argv[1], model_path=sys.argv[2], **SMALL)
    try:
        complete(engine)
        for later in sys.argv[3:]:
            updated, message, *_ = engine.update_weights_from_disk(later)
            assert updated, message
            complete(engine)
    finally:
        engine.shutdown()
