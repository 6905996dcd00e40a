"""Removes the canary from a task's instruction, and finds the compiler commands in it."""

import re

_CANARY = re.compile(r"\s*(<!--.*canary.*-->|#.*canary.*)\s*", re.IGNORECASE)
_COMPILER = re.compile(r"(?<![\w./+-])(?:gcc|g\+\+)(?:[ \t]+[\w./*+=,:@-]+){2,200}")
_COMPILER_INPUT = re.compile(r"-\w.*|.*\.(c|cc|cpp|cxx|s|S|o|a)")
_TAKES_A_VALUE = ("-o", "-I", "-L", "-D", "-l", "-x", "-include", "-isystem")
_MAX_REBUILDS = 20


def without_canary(instruction: str) -> str:
    """Remove the leading marker that keeps a benchmark out of training data. No model should see it."""
    lines = instruction.split("\n")
    start = next((at for at, line in enumerate(lines) if not _CANARY.fullmatch(line[:2000])), len(lines))
    return "\n".join(lines[start:]).lstrip("\n")


def rebuild_commands(instruction: str, workdir: str) -> list[str]:
    """Return each gcc or g++ command that writes into the workdir. None can hold a shell operator."""
    commands = []
    for found in _COMPILER.finditer(instruction):
        words = _up_to_prose(found[0].split())
        output = words[words.index("-o") + 1] if "-o" in words[:-1] else ""
        inside = re.fullmatch(rf"{re.escape(workdir.rstrip('/'))}(/\w[\w.+-]*)+", output)
        has_input = any(_COMPILER_INPUT.fullmatch(word) and word[0] != "-" and word != output for word in words)
        if inside and has_input:
            # Or a program that was not made from the source would outlast a build that fails.
            commands.append(f"command -v {words[0]} >/dev/null && rm -f {output} && {' '.join(words)}")
    return list(dict.fromkeys(commands))[:_MAX_REBUILDS]


def _up_to_prose(words: list[str]) -> list[str]:
    kept = words[:1]
    for word in words[1:]:
        bare = word.rstrip(".,:") or word
        if kept[-1] not in _TAKES_A_VALUE and not _COMPILER_INPUT.fullmatch(bare):
            break
        kept.append(bare)
        if bare != word:
            break
    return kept
