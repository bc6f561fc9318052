"""Writes as a tokenizer.json the tokenizers that transformers has only with SentencePiece: Marian's and SigLIP's."""

import re
import string
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from lowerkit.errors import LowerkitError
from lowerkit.tasks.media.extras import import_extra

# No piece that has this can be found in a text, in which every space has become a mark. Decoding takes it out.
_UNREACHABLE = " "
# SentencePiece's normalizer leaves this character as it is, and no model has a piece for it.
_UNKNOWN_CHARACTER = "\U0010fffd"


def convert_marian(tokenizer: Any) -> Any:
    """Marian has a model of SentencePiece for each language, and one vocabulary with the ids of both.

    A piece that the vocabulary lacks gets an id after its end, which the encoder must read as the unknown token.
    """
    if tokenizer.separate_vocabs:
        raise LowerkitError("this MarianTokenizer has separate_vocabs, and a file holds one vocabulary for both sides")
    library, ids = import_extra("tokenizers"), tokenizer.get_vocab()
    scores, steps = _read_model(tokenizer.spm_source)
    by_id = {number: piece for piece, number in ids.items()}
    pieces = [by_id.get(number, f"<unused {number}>") for number in range(count_marian_ids(tokenizer))]
    pieces += [piece for piece in scores if piece not in ids]
    # SentencePiece gives a run of characters that it does not know as one piece, and one alone may have an id.
    known = "".join(sorted({" ", *"".join(scores)}))
    steps.append(library.normalizers.Replace(library.Regex(f"[^{_escape(known)}]{{2,}}"), _UNKNOWN_CHARACTER))
    codes = tokenizer.supported_language_codes
    kept, least = {*scores, *codes, *tokenizer.all_special_tokens}, min(scores.values())
    vocabulary = [
        (
            piece if piece in kept or len(piece) == 1 else piece + _UNREACHABLE,
            scores.get(piece, _score_other(piece, least)),
        )
        for piece in pieces
    ]
    backend = _assemble(tokenizer, vocabulary, steps)
    backend.add_tokens([library.AddedToken(code, normalized=False) for code in codes])
    return backend


def count_marian_ids(tokenizer: Any) -> int:
    """Return the first of the ids that `convert_marian` gives to the pieces that the vocabulary lacks."""
    count: int = max(tokenizer.get_vocab().values()) + 1
    return count


def convert_siglip(tokenizer: Any) -> Any:
    """The first SigLIP reads a text in lower case and without punctuation.

    After a special token inside a text, this starts a word, where transformers goes on without the mark of a space.
    """
    library, (scores, steps) = import_extra("tokenizers"), _read_model(tokenizer.sp_model)
    plain = [library.normalizers.Replace(library.Regex(f"[{_escape(string.punctuation)}]"), "")]
    plain += [library.normalizers.Lowercase()] if tokenizer.do_lower_case else []
    pieces, least = tokenizer.convert_ids_to_tokens(list(range(tokenizer.vocab_size))), min(scores.values())
    vocabulary = [(piece, scores.get(piece, _score_other(piece, least))) for piece in pieces]
    return _assemble(tokenizer, vocabulary, [*plain, *steps])


CONVERTERS: Mapping[str, Callable[[Any], Any]] = {"MarianTokenizer": convert_marian, "SiglipTokenizer": convert_siglip}


def _score_other(piece: str, least: float) -> float:
    """Return a score with which a piece that the model lacks is never better than the characters that it has."""
    return least * (len(piece) + 1)


def _escape(characters: str) -> str:
    return re.sub(r"[\\\[\]^&-]", r"\\\g<0>", characters)


def _read_model(processor: Any) -> tuple[dict[str, float], list[Any]]:
    """Return the score of each piece that a text may have, and the steps of the normalizer."""
    library, formats = import_extra("tokenizers"), import_extra("sentencepiece.sentencepiece_model_pb2")
    model = formats.ModelProto.FromString(processor.serialized_model_proto())
    rules, kinds = model.normalizer_spec, formats.ModelProto.SentencePiece
    is_usual = rules.add_dummy_prefix and rules.remove_extra_whitespaces and not model.trainer_spec.byte_fallback
    if model.trainer_spec.model_type != formats.TrainerSpec.UNIGRAM or not is_usual:
        raise LowerkitError(
            "lowerkit takes a Unigram model of SentencePiece with the usual spaces and no byte fallback"
        )
    steps = [library.normalizers.Precompiled(rules.precompiled_charsmap)] if rules.precompiled_charsmap else []
    steps += [library.normalizers.Replace(library.Regex(" {2,}"), " "), library.normalizers.Strip()]
    return {one.piece: one.score for one in model.pieces if one.type in (kinds.NORMAL, kinds.USER_DEFINED)}, steps


def _assemble(tokenizer: Any, vocabulary: Sequence[tuple[str, float]], steps: list[Any]) -> Any:
    library, end = import_extra("tokenizers"), tokenizer.eos_token
    backend = library.Tokenizer(library.models.Unigram(list(vocabulary), tokenizer.unk_token_id, False))
    backend.normalizer = library.normalizers.Sequence(steps)
    backend.pre_tokenizer = library.pre_tokenizers.Metaspace()
    backend.decoder = library.decoders.Sequence(
        [library.decoders.Replace(_UNREACHABLE, ""), library.decoders.Metaspace()]
    )
    backend.add_special_tokens([library.AddedToken(one, normalized=False) for one in tokenizer.all_special_tokens])
    backend.post_processor = library.processors.TemplateProcessing(
        single=["$A", end], pair=["$A", "$B", end], special_tokens=[(end, tokenizer.eos_token_id)]
    )
    return backend
