import pytest

from trialyard.domain.attempts.rewards import NoHeadlineError, headline, parse_rewards, redact_keys
from trialyard.domain.attempts.stages import StageResult
from trialyard.domain.faults import TaskError


@pytest.mark.parametrize(
    ("files", "rewards", "expected"),
    [
        ({"reward.txt": b" 0.5\r\n"}, {"reward": 0.5}, 0.5),
        ({"reward.txt": b"\xef\xbb\xbf-3"}, {"reward": -3}, -3),
        ({"reward.txt": b"0", "reward.json": b'{"a": 0, "reward": 1}'}, {"a": 0, "reward": 1}, 1),
        ({"reward.json": b'{"zebra": 0.25, "ant": true}'}, {"zebra": 0.25, "ant": 1}, 0.25),
        ({"reward.json": b'{"points": 12}'}, {"points": 12}, 12),
        ({"reward.txt": b"0", "reward.json": b'{"total": 12}'}, {"reward": 0, "total": 12}, 0),
        ({"reward.txt": b"0", "reward.json": b'{"lint": 1, "tests": 0}'}, {"reward": 0, "lint": 1, "tests": 0}, 0),
        ({"reward.txt": b"PASS", "reward.json": b'{"reward": 1}'}, {"reward": 1}, 1),
    ],
)
def test_rewards_and_their_headline(files, rewards, expected):
    parsed = parse_rewards(files)
    assert list(parsed.items()) == list(rewards.items())
    assert headline(parsed) == expected


@pytest.mark.parametrize("text", [b"", b" \n", b"nan", b"-inf", b"1e999", b"score: 1", b"1 1", b"\xff", b"1" * 2**21])
def test_reward_txt_that_is_no_finite_number_grades_nothing(text):
    with pytest.raises(TaskError, match=r"reward\.txt"):
        parse_rewards({"reward.txt": text})


@pytest.mark.parametrize(
    "text",
    [b"{}", b"1", b"[1]", b"{", b'{"a": NaN}', b'{"a": "1"}', b'{"a": null}', b'{"a": {"b": 1}}', b"[" * 100_000],
    ids=lambda text: text[:16].decode(),
)
def test_a_bad_reward_json_does_not_fall_back_to_reward_txt(text):
    with pytest.raises(TaskError, match=r"reward\.json"):
        parse_rewards({"reward.json": text, "reward.txt": b"1"})


@pytest.mark.parametrize("first", [12, 1.5, -1])
def test_a_first_key_beyond_0_and_1_is_not_taken_for_the_score(first):
    with pytest.raises(NoHeadlineError, match='reward_key to one of "total_tests", "passed"'):
        headline({"total_tests": first, "passed": 0})


def test_a_named_key_is_the_score_and_only_a_plain_failure_may_lack_it():
    assert headline({"reward": 1, "total": 12, "passed": 7}, "passed") == 7
    assert headline({"reward": 0}, "passed") == 0
    with pytest.raises(NoHeadlineError, match=r'lack the reward_key "pased"; they have "k0", .*"k19" and 5 more'):
        headline({f"k{number}": number for number in range(25)}, "pased")


def test_a_broken_reward_txt_matters_only_if_the_score_is_in_it():
    files = {"reward.json": b'{"lint": 1, "tests": 0}', "reward.txt": b""}
    assert parse_rewards(files, "tests") == {"lint": 1, "tests": 0}
    with pytest.raises(TaskError, match=r"reward\.txt is empty") as raised:
        parse_rewards(files)
    assert not isinstance(raised.value, NoHeadlineError)


def test_a_stage_that_was_stored_without_its_headline_keeps_the_score_that_it_had():
    stored = {"name": "a", "fault": None, "timed_out": False, "exit_code": 0, "transcript": None}
    assert StageResult.model_validate(stored | {"rewards": {"total": 12, "passed": 0}}).reward == 12
    assert StageResult.model_validate(stored | {"rewards": None}).reward is None


def test_redacting_the_keys_changes_neither_the_headline_nor_the_number_of_rewards():
    rewards = {"first": 0.5, "second": 0.25, "chosen": 0.75, "reward": 1.0}
    redacted = redact_keys(rewards, lambda _: "[REDACTED]", "chosen")
    assert redacted == {"[REDACTED]": 0.5, "[REDACTED].1": 0.25, "chosen": 0.75, "reward": 1.0}
