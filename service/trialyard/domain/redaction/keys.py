"""Recognizes a key that nobody declared as a secret, by its shape or by the name that it is given."""

import re

# Each starts with fixed text, which makes the search many times faster than one pattern for all.
KEY_SHAPES = [
    re.compile(pattern)
    for pattern in (
        rb"sk-(?:(?<![A-Za-z0-9]sk-)|(?<=\\[nrt]sk-))(?=[\w-]{0,200}\d)[\w-]{20,}",
        rb"AKIA[0-9A-Z]{16}",
        rb"AIza[\w-]{35}",
        rb"gh[pousr]_[A-Za-z0-9]{36,}",
        rb"github_pat_\w{50,}",
        rb"gsk_[A-Za-z0-9]{32,}",
        rb"hf_[A-Za-z0-9]{34,}",
        rb"xai-[A-Za-z0-9]{32,}",
        rb"xox[abprs]-[\w-]{20,}",
    )
]
REFERENCE = re.compile(r"\$\w+|\$\{\w+(:-)?\}|\{env:\w+\}|os\.environ/\w+|\{\{ ?[\w.]+ ?\}\}")

_PRIVATE_KEY = re.compile(r"-----BEGIN [A-Z ]*PRIVATE KEY-----(\s|\\+[rn])++(MI|Proc-Type|[A-Za-z0-9+/]{16})")
_ISSUERS = (
    "anthropic|aws|azure|claude|cohere|deepseek|fireworks|gemini|gh|github|gitlab|google|groq|hf|hub|huggingface"
    "|litellm|llm|mistral|openai|openrouter|slack|together|wandb|xai"
)
# Narrower than the test for variables, since options have names such as auth_policy, cache_key and stop_token.
_KEY_NAME = re.compile(
    r"((api|access|auth|master|secret|private|subscription)[_-]?key"
    r"|(api|access|auth|bearer|refresh|session|_ad)[_-]?token"
    rf"|(?<![a-z])({_ISSUERS})[_-]?(key|token)|secret|passw(or)?d|passphrase|^token|^authorization)$",
    re.IGNORECASE,
)
# Such a name may as well be a setting's, so it counts only with a value that looks random.
_POSSIBLE_KEY_NAME = re.compile(r"((?<!CACHE)(?<!PUBLIC)(?<!IDEMPOTENCY)_(KEY|TOKEN)|(?i:credentials?))$")
_NAME_END = re.compile(r"[\w-]*$")
_ASSIGNMENT = re.compile(
    r"""(key|token|secret|passw(?:or)?d|passphrase|credentials?|authorization)
    (?= [\\"'\]]{0,4} (?::[ ]str)? [ \t]{0,40} [:=] [ \t]{0,40} [\\"']{0,4} (?:(?:Bearer|Basic)[ ])?
        ([\w+][\w+/.-]{11,499}+) (?![(\[]) )""",
    re.IGNORECASE | re.VERBOSE,
)
_PLACEHOLDER = re.compile(r"(?i)x{6}|\*{4}|example|placeholder|dummy|(?<![a-z])your[_ -]|no-key|not[_ -]?(needed|used)")
_STAND_IN = re.compile(
    r"(?i:(sk-)?(empty|none|null|n/?a|unused|fake|test|any(thing)?|changeme|ollama|lm-studio|x*|-|\.+)([_-]?key)?)"
    r"|<[^<>]*>|[A-Z]+(_[A-Z]+)+"
)
_LETTERS_AND_DIGITS = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[A-Za-z0-9+/-]+")
_LONGEST_NAME = 40


def is_key_name(name: str) -> bool:
    return _KEY_NAME.search(name[-_LONGEST_NAME:]) is not None


def is_key(name: str, value: str) -> bool:
    """Whether a setting's name says that its value is a key, and the value is no reference or stand-in."""
    value = value.strip().removeprefix("Bearer ")
    if REFERENCE.fullmatch(value) or _STAND_IN.fullmatch(value) or _PLACEHOLDER.search(value):
        return False
    return is_key_name(name) or bool(_POSSIBLE_KEY_NAME.search(name) and _looks_random(value))


def has_key(text: str) -> bool:
    """Whether text has a private key, a key of a known shape, or NAME=VALUE or NAME: VALUE for a key."""
    data = text.encode(errors="replace")
    shaped = (found[0].decode() for shape in KEY_SHAPES for found in shape.finditer(data))
    if _PRIVATE_KEY.search(text) or any(_has_long_word(key) and not _PLACEHOLDER.search(key) for key in shaped):
        return True
    for found in _ASSIGNMENT.finditer(text):
        # In code and in prose, what follows such a name is mostly a variable or a word.
        if _looks_random(value := found[2]) or (_has_long_word(value) and _LETTERS_AND_DIGITS.fullmatch(value)):
            name = _NAME_END.findall(text[max(0, found.end() - _LONGEST_NAME) : found.end()])[0]
            if is_key(name, value):
                return True
    return False


def _has_long_word(value: str) -> bool:
    return re.search(r"[A-Za-z0-9]{10}", value) is not None


def _looks_random(value: str) -> bool:
    if not re.fullmatch(r"[\w+][\w+/.=-]+", value):
        return False
    words = re.findall(r"[A-Za-z0-9]{12,}", value)
    return any(len(word) >= 32 or len(re.findall(r"\d+", word)) > 1 for word in words)
