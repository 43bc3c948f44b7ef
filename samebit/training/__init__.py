"""Training with the engine's bits: runs the engine's model graph under torch's autograd.

Unlike the rest of Samebit, this package imports torch.
"""

from samebit.training.logprobs import token_logprobs
from samebit.training.model import exact

__all__ = ["exact", "token_logprobs"]
