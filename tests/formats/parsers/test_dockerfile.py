import pytest

from trialyard.formats.parsers.dockerfile import insert_after_each_from, instructions


@pytest.mark.parametrize(
    "expected",
    [
        "ARG V=1\nFROM a:$V AS one\nADDED\nRUN x\nfrom b\nADDED\n",
        "FROM --platform=linux/amd64 \\\n  # why\n  a\nADDED\nRUN x",
        "FROM a\r\nADDED\nRUN python -c '\\\r\nfrom os import sep'\r\n",
        "FROM a\nADDED\nRUN python <<EOF\nfrom os import sep\nEOF\nFROM b\nADDED",
        "FROM a\nADDED\nCOPY <<-'ONE' <<\"TWO\" /\n\tFROM x\n\tONE\nFROM y\nTWO\nFROM b\nADDED",
        'FROM a\nADDED\nRUN echo "cat <<EOF"\nFROM b\nADDED',
        "# escape=`\nFROM a\nADDED\nRUN echo `\nFROM x\nRUN dir c:\\\nFROM b\nADDED",
    ],
)
def test_only_real_from_instructions_get_the_addition(expected):
    assert insert_after_each_from(expected.replace("\nADDED", ""), ["ADDED"]) == expected


def test_comments_with_many_equals_signs_are_read_in_linear_time():
    assert [found.line for found in instructions("#a=b=c=d\n" * 100 + "FROM base")] == [101]
