"""Writes the phrases of a transcript as subtitles, in SubRip's format or in WebVTT."""

import html
from collections.abc import Mapping, Sequence
from typing import Any

SUFFIXES = (".srt", ".vtt")
# A phrase to which the model gave no end is shown until the next starts, and for at most this number of seconds.
_SECONDS_WITHOUT_AN_END = 5


def write_subtitles(chunks: Sequence[Mapping[str, Any]], suffix: str) -> str:
    """Take the chunks that `return_timestamps=True` gives, and one of the `SUFFIXES`."""
    is_vtt, shown = suffix == ".vtt", [chunk for chunk in chunks if chunk["text"].strip()]
    cues = ["WEBVTT\n"] if is_vtt else []
    for number, chunk in enumerate(shown, 1):
        start, end = chunk["timestamp"]
        if end is None:
            end = min([start + _SECONDS_WITHOUT_AN_END, *(one["timestamp"][0] for one in shown[number : number + 1])])
        times = " --> ".join(_write_time(seconds, "." if is_vtt else ",") for seconds in (start, end))
        text = " ".join(chunk["text"].split())  # An empty line would end the cue.
        cues.append(f"{number}\n{times}\n{html.escape(text, quote=False) if is_vtt else text}\n")
    return "\n".join(cues)


def _write_time(seconds: float, decimal_mark: str) -> str:
    whole, milliseconds = divmod(round(1000 * seconds), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{decimal_mark}{milliseconds:03}"
