"""The languages that Whisper knows. A checkpoint lists their codes, but may name one in words."""

from __future__ import annotations

_NAMES = """
    af afrikaans, am amharic, ar arabic, as assamese, az azerbaijani, ba bashkir, be belarusian,
    bg bulgarian, bn bengali, bo tibetan, br breton, bs bosnian, ca catalan, ca valencian, cs czech,
    cy welsh, da danish, de german, el greek, en english, es spanish, es castilian, et estonian,
    eu basque, fa persian, fi finnish, fo faroese, fr french, gl galician, gu gujarati, ha hausa,
    haw hawaiian, he hebrew, hi hindi, hr croatian, ht haitian, ht haitian creole, hu hungarian,
    hy armenian, id indonesian, is icelandic, it italian, ja japanese, jw javanese, ka georgian,
    kk kazakh, km khmer, kn kannada, ko korean, la latin, lb luxembourgish, lb letzeburgesch,
    ln lingala, lo lao, lt lithuanian, lv latvian, mg malagasy, mi maori, mk macedonian,
    ml malayalam, mn mongolian, mr marathi, ms malay, mt maltese, my burmese, my myanmar, ne nepali,
    nl dutch, nl flemish, nn nynorsk, no norwegian, oc occitan, pa punjabi, pa panjabi, pl polish,
    ps pashto, ps pushto, pt portuguese, ro romanian, ro moldavian, ro moldovan, ru russian,
    sa sanskrit, sd sindhi, si sinhala, si sinhalese, sk slovak, sl slovenian, sn shona, so somali,
    sq albanian, sr serbian, su sundanese, sv swedish, sw swahili, ta tamil, te telugu, tg tajik,
    th thai, tk turkmen, tl tagalog, tr turkish, tt tatar, uk ukrainian, ur urdu, uz uzbek,
    vi vietnamese, yi yiddish, yo yoruba, yue cantonese, zh chinese, zh mandarin
"""
_CODES = {name: code for code, name in (x.strip().split(" ", 1) for x in _NAMES.split(","))}


def language_code(language: object) -> str:
    """`fr`, for any of `fr`, `French` and `<|fr|>`."""
    word = str(language).lower().strip("<|>")
    return _CODES.get(word, word)
