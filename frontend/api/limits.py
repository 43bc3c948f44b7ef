"""How much one request, and all requests together, may ask of an engine."""

from dataclasses import dataclass, field, fields

from samebit.frontend.api.errors import RequestError


def _limit(default: int, counts: str) -> int:
    return field(default=default, metadata={"help": counts})


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Past a limit, a request is refused before the costly work. Each one is also a flag."""

    max_header_bytes: int = _limit(64 * 2**10, "bytes in an HTTP request's line and headers")
    max_header_seconds: int = _limit(20, "seconds that HTTP headers may take to arrive")
    max_body_bytes: int = _limit(64 * 2**20, "bytes in an HTTP body or a line of a batch file")
    max_body_seconds: int = _limit(120, "seconds that an HTTP body may take to arrive")
    max_json_depth: int = _limit(64, "levels of nesting in an HTTP body or a line of a batch file")
    max_prompts_per_request: int = _limit(4096, "prompts in one HTTP request")
    max_prompt_chars: int = _limit(4 * 2**20, "characters in one prompt")
    max_image_bytes: int = _limit(32 * 2**20, "bytes in one image's file")
    max_image_pixels: int = _limit(2**26, "pixels in one image, before it is resized")
    max_n: int = _limit(1024, "choices for one prompt")
    max_stop_strings: int = _limit(256, "stop strings in one request")
    max_stop_chars: int = _limit(1024, "characters in one stop string")
    max_bad_word_chars: int = _limit(2**16, "characters in all bad_words of one request")
    max_array_bytes: int = _limit(2**30, "bytes of logits, states and logprobs for one prompt")
    max_memory_bytes: int = _limit(2**30, "bytes that all open HTTP requests take in the server")
    max_waiting_requests: int = _limit(16384, "sequences that wait, beyond max_num_seqs")

    def __post_init__(self) -> None:
        for limit in fields(self):
            value = getattr(self, limit.name)
            if type(value) is not int or value < 0:
                raise ValueError(f"{limit.name} must be an integer of at least 0, not {value!r}")

    def check_array_bytes(self, num_bytes: int, field: str) -> int:
        if num_bytes > self.max_array_bytes:
            raise RequestError(
                f"with {field}, the result could take {num_bytes:,} bytes but max_array_bytes is "
                f"{self.max_array_bytes:,}; ask for fewer tokens or raise the limit",
                field,
            )
        return num_bytes
