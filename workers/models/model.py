"""What every family is: the settings that it reads from config.json, and its equations."""

from collections.abc import Mapping
from typing import ClassVar

from msgspec import Struct

from samebit.workers.graph.scope import Scope
from samebit.workers.graph.values import Value
from samebit.workers.models.config import Config, Size
from samebit.workers.models.heads import Head, Purpose


class Model(Struct, kw_only=True):
    """A family. Its fields have transformers' names and defaults, as a config may omit a default.

    The fingerprint covers each field that is not at its default. So a field may be added, but none
    may be renamed, and no default may change.
    """

    model_type: ClassVar[str]  # a class that sets this is found and listed
    class_prefix: ClassVar[str]  # of transformers' classes
    base_name: ClassVar[str] = "model"  # what a model with a head puts before its base's tensors
    embedding_name: ClassVar[str] = ""  # of the table that a decoder's output may be tied to
    # Settings that change the numbers and are not followed, each with its only value that is.
    unfollowed: ClassVar[Mapping[str, object]] = {}
    tensor_aliases: ClassVar[Mapping[str, str]] = {}  # patterns in stored names, and our spellings
    interleaves_experts: ClassVar[bool] = False  # see `split_experts`

    vocab_size: Size
    hidden_size: Size
    max_position_embeddings: Size

    def resolve(self, config: Config, max_model_len: int | None) -> None:
        """Fills in the settings that the config leaves implicit, or has several spellings for."""

    def states(self, m: Scope) -> Value:
        """Returns the final state of each token."""
        raise NotImplementedError

    def logits(self, h: Value) -> Value:
        name = self.embedding_name if self.is_tied else "lm_head"
        return Scope().unembed(name, h, self.vocab_size)

    def head(self, config: Config, purpose: Purpose) -> Head:
        raise NotImplementedError

    def unused_tensors(self, purpose: Purpose) -> str:
        """Returns a pattern for the buffers and training heads, which no result depends on."""
        raise NotImplementedError

    @property
    def is_encoder(self) -> bool:
        """Whether it attends both ways, and so has no cache and cannot generate."""
        return False

    @property
    def is_tied(self) -> bool:
        return False

    @property
    def max_positions(self) -> int:
        """The longest sequence that it can take."""
        return self.max_position_embeddings

    @property
    def default_length(self) -> int | None:
        """The longest sequence that the model is meant for, if that is below `max_positions`."""
        return None

    @property
    def num_token_types(self) -> int:
        return 0

    @property
    def latent_head_dims(self) -> tuple[int, int] | None:
        """The sizes of a head's key and value, if latent attention makes them."""
        return None
