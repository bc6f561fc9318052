"""Texts on which a task's result is verified."""

SENTENCE = "Anna Schmidt took the early train from Berlin to Prague, and the journey was better than she had hoped."
TEXTS = {
    "a sentence": SENTENCE,
    "a text with accents and symbols": "Café prices rose by 12% — naïve visitors paid €4.50 for it in 東京!",
    "one word": "Hello",
}

# A zero-shot classifier is verified with these.
LABELS = ["cat", "sea"]


def make_texts(max_length: int) -> dict[str, str]:
    return {**TEXTS, "a text that is too long": make_long_text(max_length)}


def make_long_text(max_length: int) -> str:
    return " ".join([SENTENCE] * (max_length // len(SENTENCE.split()) + 1))
