import json
from urllib.parse import quote
from xml.sax.saxutils import escape

import pytest

from ckptbench.redaction import is_secret, redact
from tests.support.command import ONCE, TINY
from tests.support.servers import flags, with_options


@pytest.mark.parametrize(
    "secret", ["Alpha9/Beta+Gamma=\r", "Alpha9\nBeta&'Gamma\\", "Alpha9éBeta Gamma"]
)
@pytest.mark.parametrize(
    "spell", [str, repr, ascii, json.dumps, quote, escape, lambda s: repr(repr(s.encode()))]
)
def test_no_spelling_of_a_secret_shows(monkeypatch, secret, spell):
    monkeypatch.setenv("AWS_SESSION_TOKEN", secret)
    shown = redact(f"it refused {spell(secret)}, sadly")
    assert "it refused" in shown and not [w for w in ("Alpha9", "Beta", "Gamma") if w in shown]


def test_credentials_from_a_file_with_windows_line_ends_work(cli, s3):
    target = with_options(s3, secret_access_key=s3.options["secret_access_key"] + "\r")
    assert cli("run", *flags(target), *TINY, *ONCE, "--json").json["status"] == "ok"


def test_a_token_that_no_header_can_hold_is_not_shown(cli, s3):
    done = cli("run", *flags(with_options(s3, session_token="Alpha9\rGamma7")), "--json", code=3)
    assert "Alpha9" not in done.stdout + done.stderr and "Gamma7" not in done.stdout + done.stderr


@pytest.mark.parametrize(
    ("name", "value", "secret"),
    [
        ("secret_access_key", "x", True),
        ("monkey:region", "x", False),
        ("sse_kms_key_id", "alias/ours", False),
        ("kms_key_name", "projects/p", False),
        ("client_kwargs", '{"aws_secret_access_key": "x"}', True),
        ("s3_additional_kwargs", '{"SSEKMSKeyId": "x"}', False),
    ],
)
def test_what_is_a_secret(name, value, secret):
    assert is_secret(name, value) == secret
