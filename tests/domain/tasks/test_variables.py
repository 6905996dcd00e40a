import pytest

from trialyard.domain.faults import TaskError
from trialyard.domain.tasks.variables import looks_like_credential, resolve


def test_only_a_whole_value_is_a_template_and_an_empty_value_beats_the_default():
    env = {"a": "${SET}", "b": "${UNSET:-d}", "c": "${EMPTY:-d}", "d": "x-${SET}", "e": "$SET", "f": "${UNSET:-}"}
    resolved = resolve(env, {"SET": "s", "EMPTY": ""})
    assert resolved == {"a": "s", "b": "d", "c": "", "d": "x-${SET}", "e": "$SET", "f": ""}


def test_every_missing_variable_is_named():
    with pytest.raises(TaskError, match=r"\$\{ONE\}, \$\{TWO\}"):
        resolve({"a": "${TWO}", "b": "${ONE}"}, {})


def test_names_that_look_like_credentials():
    names = ["OPENAI_API_KEY", "gh_token", "DB_PASSWORD", "BASIC_AUTH", "MAX_TOKENS", "REGION"]
    assert list(filter(looks_like_credential, names)) == names[:4]
