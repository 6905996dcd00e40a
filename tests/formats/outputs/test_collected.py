import io
import tarfile

from tests.support.tasks import Link, tar
from trialyard.domain.redaction.redactor import Redactor
from trialyard.formats.outputs.collected import AGENT_LOGS, VERIFIER_LOGS, CollectedFiles, FileLimits


def collect(files, secrets=()):
    spool = io.BytesIO()
    collected = CollectedFiles(spool, FileLimits(20, 100, 5), Redactor(secrets), {"agent/out.txt"})
    collected.want(AGENT_LOGS | VERIFIER_LOGS)
    whole = collected.read(io.BytesIO(tar(files)), "/")
    kept = {path: spool.getvalue()[file.offset : file.offset + file.size] for path, file in collected.files.items()}
    return collected, kept, whole


def test_only_plain_files_with_safe_names_are_kept():
    collected, kept, _ = collect(
        {
            "logs/agent/fine": "a",
            "logs/agent/fine/child": "b",
            "logs/agent/../../etc/passwd": "c",
            "logs/agent/link": Link("/etc/passwd"),
            "logs/agent/out.txt/child": "d",
            "logs/result.json": "e",
            "logs/agent/\udcff": "f",
        }
    )
    assert kept == {"agent/fine": b"a", "agent/\ufffd": b"f"}
    assert len(collected.notes) == 4


def test_a_cut_leaves_no_first_half_of_a_secret():
    collected, kept, whole = collect({"logs/agent/key": "0123456789 sk-secret-value"}, ["sk-secret-value"])
    assert kept == {"agent/key": b"0123456789 "}
    assert (whole, collected.cut, collected.files["agent/key"].cut) == (True, True, True)


def test_a_secret_that_reads_as_a_number_does_not_change_the_reward():
    collected, kept, _ = collect({"logs/verifier/reward.txt": "0.123456"}, ["123456"])
    assert collected.reward_files == {"reward.txt": b"0.123456"}
    assert kept == {"verifier/reward.txt": b"0.[REDACTED]"}


def test_reading_stops_at_the_limit_on_files():
    _, kept, whole = collect({f"logs/agent/{n}": "" for n in range(50)})
    assert (len(kept), whole) == (5, False)


def test_files_that_are_not_wanted_use_none_of_the_allowance():
    _, kept, whole = collect({f"logs/other/{n}": "" for n in range(50)} | {"logs/verifier/report": "a"})
    assert (kept, whole) == ({"verifier/report": b"a"}, True)


def test_files_that_fill_the_allowance_exactly_are_whole():
    _, kept, whole = collect({f"logs/agent/{n}": bytes(20) for n in range(5)})
    assert (len(kept), whole) == (5, True)


def test_a_secret_that_shares_a_part_with_a_path_loses_no_file_and_no_reward():
    files = {"logs/verifier/reward.txt": "1", "logs/agent/sk-first-key": "a", "logs/agent/sk-other-key": "b"}
    collected, kept, _ = collect(files, ["/logs/verifier/reward.key", "reward", "sk-first-key", "sk-other-key"])
    assert collected.reward_files == {"reward.txt": b"1"}
    assert kept == {"verifier/reward.txt": b"1", "agent/[REDACTED]": b"a", "agent/[REDACTED].1": b"b"}


def test_a_reward_file_that_is_a_hard_link_is_read_as_it_was_written():
    collected, _, _ = collect({"logs/verifier/a": '{"r": 0.123456}'}, ["123456"])
    link = tarfile.TarInfo("logs/verifier/reward.json")
    link.type, link.linkname = tarfile.LNKTYPE, "logs/verifier/a"
    collected.read(io.BytesIO(link.tobuf() + bytes(1024)), "/")
    assert collected.reward_files == {"reward.json": b'{"r": 0.123456}'}
    assert collected.content("verifier/reward.json") == b'{"r": 0.999999}'
