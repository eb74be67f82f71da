"""Lets SGLang run on a CPU, for which its wheel has no compiled kernels."""

import os
import sys
from unittest import mock

os.environ["SGLANG_USE_CPU_ENGINE"] = "1"
sys.modules.update({name: mock.MagicMock() for name in ("sgl_kernel", "sgl_kernel.kvcacheio")})
