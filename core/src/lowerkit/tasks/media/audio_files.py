"""Decodes the file of a recording with PyAV, and refuses one of which a part would be lost."""

import io
import os
import re
import wave
from collections.abc import Iterator
from typing import Any, BinaryIO

from lowerkit.errors import LowerkitError
from lowerkit.tasks.media.extras import import_extra
from lowerkit.tasks.media.warning import warn_each_time

WHAT_TO_GIVE = "Give the path of a WAV, FLAC, MP3, M4A or Ogg file, or an array of samples"
_MOST_HOURS = 12
_LEAST_RATE, _MOST_RATE = 1_000, 768_000
# FFmpeg also reads playlists, which name other files and URLs. It gets none of those formats, and no protocol.
_FORMATS = "aac,ac3,aiff,amr,ape,asf,au,avi,caf,eac3,flac,flv,matroska,mov,mp3,mpeg,mpegts,nistsphere,ogg,w64,wav,wv"
_OPTIONS = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}
# A sound file may be this much shorter than it states, because of an encoder's delay and the drift of a clock.
_SLACK_SECONDS, _SLACK_SHARE = 0.2, 0.001
_SLACK_BYTES = 1024
# A program that writes a WAV file to a pipe states a size of about 2 or 4 GiB in the place of the real one.
_LEAST_MADE_UP_SIZE = 0x7F000000


def check_length(samples: float, rate: int, name: str) -> None:
    if not _LEAST_RATE <= rate <= _MOST_RATE:
        raise LowerkitError(f"{name} has a sampling rate of {rate} Hz, not one from {_LEAST_RATE} to {_MOST_RATE}")
    if samples / rate > _MOST_HOURS * 3600:
        raise LowerkitError(f"{name} is too long: a recording may last {_MOST_HOURS} hours. Give it in parts")


def decode(file: BinaryIO, name: str) -> Iterator[Any]:
    """Yield PyAV's frames. The file is decoded twice, so that a fault is found before any work is done on it."""
    av = import_extra("av")
    try:
        with _open(file) as container:
            tracks = container.streams.audio
            if not tracks:
                raise LowerkitError(f"this model takes audio, and {name} has no sound")
            for _ in _read_frames(container, file, name):
                pass
            if len(tracks) > 1:
                warn_each_time(f"{name} has {len(tracks)} audio tracks, and only the first is read")
        with _open(file) as container:
            yield from _read_frames(container, file, name)
    except (av.FFmpegError, OSError) as error:
        raise LowerkitError(
            f"this model takes audio, and {name} cannot be read as such: it is damaged, or of another kind. "
            f"{WHAT_TO_GIVE}"
        ) from error


def _open(file: BinaryIO) -> Any:
    file.seek(0)
    av = import_extra("av")
    # Before version 19, PyAV refuses a file whose tags are not UTF-8 unless it is told otherwise.
    lenient = {"metadata_errors": "ignore"} if int(av.__version__.partition(".")[0]) < 19 else {}
    return av.open(file, "r", container_options=_OPTIONS, **lenient)


def _read_frames(container: Any, file: BinaryIO, name: str) -> Iterator[Any]:
    stream, invalid_data = container.streams.audio[0], import_extra("av").InvalidDataError
    stated = _find_stated_seconds(container, stream)
    check_length(stated * _LEAST_RATE, _LEAST_RATE, name)
    seconds, end, lost_packets = 0.0, 0, 0
    # An MP4 file lists its packets, so it has no padding. In fragments, it seems to end wherever it is damaged.
    may_have_padding = "mp4" not in container.format.name
    for packet in container.demux(stream):
        end = max(end, (packet.pos or 0) + packet.size)
        try:
            frames = packet.decode()
        except invalid_data:
            # Padding may stand before the sound or as one packet after it, and a tag between two joined MP3 files.
            lost_packets += seconds > 0 and not bytes(packet).startswith((b"ID3", b"TAG"))
            frames = []
        if lost_packets > (1 if may_have_padding and not frames else 0):
            raise _damaged(name, f"it cannot be decoded at {seconds:.1f} s")
        for frame in frames:
            seconds += frame.samples / frame.sample_rate
            check_length(seconds * frame.sample_rate, frame.sample_rate, name)
            yield frame
    if stated - seconds > _SLACK_SECONDS + _SLACK_SHARE * stated:
        raise _damaged(name, f"its header states a length of {stated:.1f} s, and it holds {seconds:.1f} s")
    if container.format.name == "wav" and end:
        _check_wav_header(file, end, name)


def _find_stated_seconds(container: Any, stream: Any) -> float:
    """Return the length that the file states, or 0 if it states none."""
    # FFmpeg guesses these from the bit rate. The header in which an MP3 file has its length also delays its start.
    if container.format.name in ("aac", "amr") or (container.format.name == "mp3" and not stream.start_time):
        return 0
    if stream.duration:
        return float(stream.duration * stream.time_base)
    return (container.duration or 0) / import_extra("av").time_base if len(container.streams) == 1 else 0


def _check_wav_header(file: BinaryIO, end: int, name: str) -> None:
    """FFmpeg stops at the end of the file or at the length in the header, and does not tell if the two differ."""
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    if file.read(4) == b"RIFF" and size + _SLACK_BYTES < int.from_bytes(file.read(4), "little") < _LEAST_MADE_UP_SIZE:
        raise _damaged(name, "it ends before the length that its header states")
    file.seek(end + end % 2)
    # Only the name of another chunk, or a tag, may follow the samples. "RIFF" is the start of a second file.
    if size - end > _SLACK_BYTES and not re.match(rb"(?!RIFF)[\w ]{4}|ID3", file.read(4)):
        raise _damaged(name, "it goes on after the length that its header states")


def encode_wav(samples: Any, rate: int) -> bytes:
    """Return a file of 16-bit samples for an array of floats from -1 to 1."""
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, rate, len(samples), "NONE", ""))
        writer.writeframes((samples * 2**15).round().clip(-(2**15), 2**15 - 1).astype("int16").tobytes())
    return file.getvalue()


def _damaged(name: str, how: str) -> LowerkitError:
    return LowerkitError(f"{name} is damaged: {how}. To use what is left, convert it with a tool such as ffmpeg")
