"""This is not vLLM, but Samebit in its place."""

import sys

from samebit.frontend.as_vllm.modules import install

install(sys.modules[__name__])
