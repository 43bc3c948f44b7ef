"""Training with the engine's bits: runs the engine's model graph under torch's autograd.

Unlike the rest of Samebit, this package imports torch.
"""

from samebit.training.logprobs import token_logprobs
from samebit.training.model import exact
from samebit.training.trl import exact_trainer

__all__ = ["exact", "exact_trainer", "token_logprobs"]
