"""Open chat questions, whose answers have little to copy from them."""

_TOPICS = (
    "volcanoes",
    "chess",
    "bread",
    "the Moon",
    "bees",
    "compilers",
    "jazz",
    "glaciers",
)
_FORMS = (
    "Tell me about {}.",
    "What do people often get wrong about {}?",
    "Write a short story that involves {}.",
    "How would you explain {} to a child?",
)
QUESTIONS = tuple(form.format(topic) for form in _FORMS for topic in _TOPICS)


def as_chat(question):
    return [{"role": "user", "content": question}]
