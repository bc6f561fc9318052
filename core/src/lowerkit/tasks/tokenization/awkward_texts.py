"""Texts on which tokenizers tend to differ. `lowerkit extract` uses them too, so this imports no compiler."""

import unicodedata

AWKWARD_TEXTS = (
    *("", " ", "a", "\n", " a ", "  two  spaces,\ta tab\r\n\r\n  and lines \n", "nul\0and\x04controls\u200b\ufeff."),
    *("I'm sure they'LL say it's $1,234,567.891 (50%)...", "path/to_file.py::Name#3 <b>[x]</b> a▁b ##c Ġd"),
    *("Crème brûlée à Zürich", unicodedata.normalize("NFD", "Tiếng Việt, señor, 안녕"), "q\u0307\u0323 a\u0301\u0328"),
    *(
        "İstanbul STRAẞE ǅ ΟΔΟΣ ſ'ſ",
        "ﬁn ① Ｆｕｌｌ ﾊﾟﾝ ™\u0301 ½ ㌔ ٣",
        "안녕하세요",
        "今日は天気がいいですね。",
        "مرحبًا بالعالم",
    ),
    *("नमस्ते क्षत्रिय", "สวัสดีครับ น้ำ", "👩‍👩‍👧 🇨🇭 👍🏽 ❤️ 1️⃣", "no\u00a0break\u3000wide\u2028line"),
    *("x" * 99, "x" * 101, "=" * 300, " " * 300, "\n" * 70, "pneumonoultramicroscopicsilicovolcanoconiosis" * 5),
)
