"""Train with the engine's bits. Unlike the rest of Samebit, this module imports torch."""

from samebit.frontend.training.logprobs import token_logprobs
from samebit.frontend.training.model import exact

__all__ = ["exact", "token_logprobs"]
