import base64
import html
import json
import os
import random
import shlex
import subprocess
import sys
import tracemalloc
from urllib.parse import quote, urlencode

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trialyard.domain.redaction.redactor import RedactedStream, Redactor

SECRET = 'sk-"é/key"\\123456'
SECRETS = [
    "wJalrXUtnFEMI/K7MDENG+bPxRfiCYZQ3vT8hKEY",
    "Zq7&Lm2<Xv9>Rt4'Kp8\"Hw3 Bn6/Yc1+Gd5=Js0%41\\nUf?",
    "пароль-Ключ-🔑-секретный",
    "Zq7/Lm2&X'v9",
]
SERVICE_ACCOUNT = {"type": "service_account", "id": 104729384756, "on": True, "keys": ["Zq7Lm2Xv9Rt4Kp8Hw3\nBn6é"]}


@pytest.mark.parametrize(
    "spelling",
    [
        SECRET,
        json.dumps(SECRET)[1:-1],
        json.dumps(SECRET, ensure_ascii=False)[1:-1],
        json.dumps(json.dumps(SECRET)[1:-1])[1:-1],
        json.dumps(SECRET)[1:-1].replace("/", "\\/"),
        quote(SECRET, safe=""),
        base64.b64encode(SECRET.encode()).decode(),
    ],
)
def test_each_spelling_of_a_secret_is_replaced(spelling):
    assert Redactor([SECRET]).text(f"a {spelling} b") == "a [REDACTED] b"


@pytest.mark.parametrize("before", [b"", b"u:", b"user:", b"users:", b"a"])
def test_base64_that_holds_a_secret_is_replaced(before):
    secret = "".join(map(str, range(60)))
    assert len(Redactor([secret]).data(base64.b64encode(before + secret.encode() + b"\n"))) < 30
    assert len(Redactor([secret]).data(base64.encodebytes(secret.encode() + b"\n"))) < 30


def test_one_line_of_a_multi_line_secret_is_replaced():
    assert Redactor(["first-line-of-it\nsecond-line-of-it"]).text("> second-line-of-it") == "> [REDACTED]"


def test_a_very_short_value_does_not_shred_the_log():
    assert Redactor(["1", "true", ""]).text('{"ok": true, "n": 1}') == '{"ok": true, "n": 1}'


def test_text_is_made_storable():
    assert Redactor().text("a\0b\ud800") == "a\ufffdb\ufffd"


@given(
    secrets=st.lists(st.text("ab", min_size=6, max_size=9), min_size=1, max_size=3),
    chunks=st.lists(st.text("ab", max_size=8), max_size=12),
)
def test_how_the_input_is_split_makes_no_difference(secrets, chunks):
    redactor = Redactor(secrets)
    stream = RedactedStream(redactor)
    streamed = b"".join(stream.feed(chunk.encode()) for chunk in chunks) + stream.end()
    assert streamed == redactor.data("".join(chunks).encode())
    assert not any(secret.encode() in streamed for secret in secrets)


def test_only_what_could_begin_a_secret_is_held_back():
    stream = RedactedStream(Redactor(["sk-12345678"]))
    assert stream.feed(b"ready\n") == b"ready\n"
    assert stream.feed(b"key: sk-1234567") == b"key: "
    assert stream.end(cut=True) == b""


def streamed(redactor, data, sizes):
    stream, parts, at = RedactedStream(redactor), [], 0
    while at < len(data):
        parts.append(stream.feed(data[at : (at := at + next(sizes))]))
    return b"".join(parts) + stream.end()


def in_a_row(text, length):
    return {text[at : at + length] for at in range(len(text) - length + 1)}


def printed_by(script, secret):
    env = {"PATH": os.environ["PATH"], "LC_ALL": "C.UTF-8", "S": secret}
    return subprocess.run(["bash", "-c", f"exec 2>&1; {script}"], env=env, capture_output=True, check=True).stdout


@pytest.mark.parametrize("secret", SECRETS)
@pytest.mark.parametrize(
    "script",
    [
        """curl -qs --libcurl - --data-urlencode "k=$S" file:///dev/null | grep 'POSTFIELDS,' | tr -d ');'""",
        'set -x; : "$S"',
        'LC_ALL=C; set -x; : "$S"',
        'printf %q "$S"',
        "declare -p S",
        """printf 'k=%s' "$S" | grep --color=always -E '[A-Z7ю]'""",
    ],
)
def test_what_real_programs_make_of_a_secret_is_replaced(script, secret):
    stored = Redactor([secret]).data(printed_by(script, secret)).decode()
    without_colours = stored.replace("\x1b[01;31m\x1b[K", "").replace("\x1b[m\x1b[K", "")
    assert without_colours.rstrip("'\"\n").lstrip("+ :$'").rpartition("=")[2].lstrip('"') == "[REDACTED]"


def as_go_writes_json(text):
    return json.dumps(text, ensure_ascii=False)[1:-1].translate({ord(c): f"\\u{ord(c):04x}" for c in "&<>"})


@pytest.mark.parametrize("secret", SECRETS)
@pytest.mark.parametrize(
    "escape",
    [
        quote,
        lambda text: quote(quote(text)).replace("%252541", "%2541").replace("%255Cn", "%5Cn"),
        lambda text: urlencode({"": text})[1:],
        as_go_writes_json,
        html.escape,
        lambda text: html.escape(text).encode("ascii", "xmlcharrefreplace").decode(),
        lambda text: repr(text.encode())[2:-1],
        lambda text: shlex.quote(text).strip("'"),
        lambda text: json.dumps(f"{text[:4]}\x1b[1m{text[4:]}")[1:-1],
    ],
)
def test_an_escaped_secret_is_replaced_whole(escape, secret):
    assert Redactor([secret]).text(f"a {escape(secret)} b") == "a [REDACTED] b"


@pytest.mark.parametrize("program", ["base64", "base64 -w 9", "basenc --base64url -w 64"])
def test_a_wrapped_dump_of_the_environment_hides_the_secret_wherever_the_lines_break(program):
    redactor = Redactor(SECRETS[:1])
    script = f'for n in {{1..57}}; do env -i "A=$(printf %${{n}}s)" "S=$S" | {program}; echo; done'
    for dump in printed_by(script, SECRETS[0]).split(b"\n\n")[:-1]:
        # Of the secret's 53 characters in base64, at most 5 stay, before a line break.
        assert len(redactor.data(dump).replace(b"\n", b"")) <= len(dump.replace(b"\n", b"")) - 47 + len("[REDACTED]")


def test_pytests_shortened_assertions_show_neither_end(tmp_path):
    secret = SECRETS[0] * 2 + "Zq7Lm2Xv9Rt4Kp8Hw3"
    (tmp_path / "test_it.py").write_text(
        "from os import environ as e\n"
        "def test_equal(): assert e['S'] == 'other'\n"
        "def test_nearly(): assert e['S'] == e['S'][:-1] + '!'\n"
        "def test_in(): assert 'other' in 3 * e['S']\n"
    )
    script = f"cd {tmp_path}; PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 {sys.executable} -m pytest || true"
    printed = printed_by(script, secret).decode()
    assert f"{secret[:12]}...{secret[-13:]}" in printed
    stored = Redactor([secret]).text(printed)
    assert (in_a_row(secret, 16) & in_a_row(stored, 16), secret[:12] + "..." in stored) == (set(), False)


_PIECES = [*"abXY01 \n\"'\\%&;#:,{}/+é🔑", "\\n", "\\u00e9", "%41", "%25", "&amp;", "\x1b[1m", "\\ud83d", "\\udd11"]


@settings(max_examples=60)
@given(st.integers())
def test_no_16_bytes_in_a_row_get_through_however_the_output_is_split(seed):
    dice = random.Random(seed)
    secret = "".join(dice.choice(_PIECES) + dice.choice("ghijkGHIJK") for _ in range(dice.randint(8, 40))).strip()
    raw, parts = secret.encode(), []
    forms = [
        raw,
        *(encode(bytes(n) + raw)[4:-4] for n in range(3) for encode in (base64.b64encode, base64.urlsafe_b64encode)),
    ]
    for _ in range(dice.randint(1, 12)):
        form, width = dice.choice(forms), dice.randint(1, 80)
        part = form[(start := dice.randrange(len(form))) : start + dice.randint(1, 90)]
        parts += [part if form is raw else b"\n".join(part[at : at + width] for at in range(0, len(part), width))]
        parts += ["".join(dice.choices(_PIECES, k=dice.randrange(4))).encode() * dice.choice([1, 1, 1, 300])]
    redactor, output = Redactor([secret]), b"".join(parts)
    stored = streamed(redactor, output, iter(lambda: dice.choice([1, 2, 7, 50, 400]), None))
    assert stored == redactor.data(output)
    assert not in_a_row(raw, 16) & in_a_row(stored, 16)
    assert not {each for form in forms[1:] for each in in_a_row(form, 16)} & in_a_row(stored.replace(b"\n", b""), 16)


_DOCUMENTS = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(-1e30, 1e30)
    | st.lists(st.sampled_from(_PIECES)).map("".join),
    lambda inner: st.lists(inner) | st.dictionaries(st.text('ab"\\é', max_size=20), inner),
    max_leaves=12,
)


@settings(max_examples=40)
@given(_DOCUMENTS, st.sampled_from([None, 4]), st.booleans(), st.randoms(use_true_random=False))
def test_json_stays_valid_whichever_part_of_it_is_a_secret(document, indent, ensure_ascii, dice):
    text = json.dumps({"a": document, "b": SERVICE_ACCOUNT}, indent=indent, ensure_ascii=ensure_ascii)
    for _ in range(5):
        secret = text[(start := dice.randrange(len(text))) : start + dice.randint(16, 60)]
        assert isinstance(json.loads(Redactor([secret]).data(text.encode())), dict), secret


def test_a_json_credential_leaves_its_punctuation_and_other_documents_values():
    redactor = Redactor([json.dumps(SERVICE_ACCOUNT)])
    assert redactor.text(json.dumps(SERVICE_ACCOUNT)) == (
        '{"[REDACTED]": "[REDACTED]", "[REDACTED]": 999999999999, "[REDACTED]": true, "[REDACTED]": ["[REDACTED]"]}'
    )
    assert redactor.text('{"type": "server", "id": 7}') == '{"type": "server", "id": 7}'


def test_a_whole_line_is_not_held_back_unless_it_ends_inside_a_secret():
    stream = RedactedStream(Redactor(SECRETS))
    assert [stream.feed(line) for line in (b"w\n", b"wJa\n", SECRETS[0].encode() + b"\n", b"k=wJalrXU\n")] == [
        b"w\n",
        b"wJa\n",
        b"[REDACTED]\n",
        b"k=",
    ]


@pytest.mark.parametrize("filler", [b"\\", b"\n", SECRETS[0].encode()])
def test_memory_stays_flat_on_output_that_could_always_go_on_to_be_a_secret(filler):
    stream, chunk = RedactedStream(Redactor(SECRETS[:1])), filler * (60_000 // len(filler))
    stream.feed(SECRETS[0][:10].encode())
    tracemalloc.start()
    for _ in range(50):
        stream.feed(chunk)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 1.5 * 1024**2


def test_attempts_share_one_index_of_their_jobs_large_secrets():
    large = [random.Random(1).randbytes(20_000).hex()]
    first, second = Redactor(large, ["first-token"]), Redactor(large, ["second-token"])
    assert first.indexes[0] is second.indexes[0]
    assert second.text(f"{large[0][99:130]} first-token second-token") == "[REDACTED] first-token [REDACTED]"


def test_a_text_that_shares_a_host_with_a_secret_does_not_hold_that_secret():
    redactor = Redactor(["https://index.invalid/simple?token=0123"])
    assert not redactor.has_whole_secret("https://index.invalid/simple")
    assert redactor.has_whole_secret("-i https://index.invalid/simple?token=0123")


def test_a_secret_in_a_hosts_name_is_found_in_lower_case():
    secret = "Zq7Lm2Xv9Rt4Kp8Hw3Bn6"
    assert Redactor([secret]).text(f"{secret.lower()}.invalid") == "[REDACTED].invalid"


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32"])
def test_a_secret_in_wide_characters_is_replaced_as_a_terminal_would_show_it_whole(encoding):
    data = f"key={SECRETS[0]};".encode(encoding)
    assert Redactor(SECRETS).data(data).replace(b"\0", b"").endswith(b"key=[REDACTED];")
