#!/usr/bin/env python3
"""real_model.py FOLDER: makes a real model a case as in the corpus, with safetensors' bytes."""

import hashlib
import json
import sys
from pathlib import Path

import safetensors
from huggingface_hub import snapshot_download

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"

model = Path(snapshot_download(NAME, allow_patterns=["config.json", "model.safetensors"]))
stored = safetensors.deserialize((model / "model.safetensors").read_bytes())
tensors = {name: {"sha256": hashlib.sha256(it["data"]).hexdigest()} for name, it in stored}

case = Path(sys.argv[1])
case.mkdir()
(case / "ckpt").symlink_to(model)
(case / "expected.json").write_text(json.dumps({"url": f"hf://{NAME}", "tensors": tensors}))
