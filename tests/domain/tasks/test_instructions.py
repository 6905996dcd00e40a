import pytest

from trialyard.domain.tasks.instructions import rebuild_commands


@pytest.mark.parametrize(
    ("instruction", "commands"),
    [
        ("Run `gcc -O3 -o /app/a /app/a.c -lm` and wait.", ["gcc -O3 -o /app/a /app/a.c -lm"]),
        ("We compile with g++ a.cpp -o /app/a. Then we run it", ["g++ a.cpp -o /app/a"]),
        ("gcc *.c -I include -o /app/a and nothing else", ["gcc *.c -I include -o /app/a"]),
        ("gcc a.c -o /app/a; rm -rf / && gcc a.c -o /app/$(id)", ["gcc a.c -o /app/a"]),
        ("gcc a.c -o /usr/bin/python3, gcc a.c -o /app/../bin/sh, gcc -o /app/a, arm-gcc a.c -o /app/a", []),
        ("Use gcc to build it as -o /app/a", []),
    ],
)
def test_what_is_rebuilt(instruction, commands):
    assert [command.rpartition(" && ")[2] for command in rebuild_commands(instruction, "/app")] == commands
