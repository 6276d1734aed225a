import pytest

from raywatch.journal.events import clip
from raywatch.journal.redact import redact


@pytest.mark.parametrize(
    ("text", "left"),
    [
        ("cannot open postgres://me:pw@db:5432/runs.", "cannot open postgres://***@db:5432/runs."),
        ("git+https://TOKEN@example.com/a.git@main", "git+https://***@example.com/a.git@main"),
        ("redis://:p@ss@cache/0", "redis://***@cache/0"),
        ("s3://KEY:se/cr+et@bucket/data", "s3://***@bucket/data"),
        ("403 for 'https://b.example/x?X-Amz-Signature=1&e=2': no", "403 for 'https://b.example/x?***': no"),
        ("Max retries with url: /x.tar?sv=1&sig=2 (Caused by", "Max retries with url: /x.tar?*** (Caused by"),
    ],
)
def test_credentials_and_queries_go(text, left):
    assert redact(text) == left == redact(left)


@pytest.mark.parametrize(
    "text",
    [
        "gs://bucket/run@2 and http://head:8265/a/@b, mail me@example.com",
        "abfss://container@account.dfs.core.windows.net/run",
        "Is it set? lr=0.1",
    ],
)
def test_other_text_stays(text):
    assert redact(text) == text


def test_a_cut_through_a_url_leaves_no_half_of_its_password():
    assert not any(
        "hunter" in clip("x" * before + " https://me:hunter2@host " + "y" * 500, 200) for before in range(99)
    )
