import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from persistence import errors, redact

# Made up here, in pieces, so that no scanner takes them for real.
BODY = "Zq9" * 12
TOKENS = [
    f"123456789:{BODY}",
    f"xoxb-{BODY}",
    f"sk-ant-{BODY}",
    f"ghp_{BODY}",
    f"AIza{BODY}",
    "AKIA" + "Z9" * 8,
    f"eyJ{BODY}.eyJ{BODY}.{BODY}",
    f"M{BODY[:23]}.{BODY[:6]}.{BODY}",
    "-----BEGIN RSA " + f"PRIVATE KEY-----\n{BODY}\n-----END RSA PRIVATE KEY-----",
    "gwk1:primary:ab123456:" + "0f" * 32,  # Its end has the shape of a bot token too.
]
FORMS = [
    "Authorization: Bearer {}",
    "authorization: Basic {}",
    "sent bearer {} twice",
    "PASSWORD={} next",
    "?access_token={}",
    '{{"api_key": "{}", "n": 1}}',
    "{{'client_secret': 'a b {}'}}",
    "postgresql://user:{}@host/db",
    "postgresql://user:a/{}@host/db",
    "https://api.telegram.org/bot123456789:{}/sendMessage",
    "https://hooks.slack.com/services/T1/B2/{}",
    "-----BEGIN " + "PRIVATE KEY-----\n{}",
]


@pytest.mark.parametrize("token", TOKENS, ids=range(len(TOKENS)))
def test_a_token_is_masked_and_its_surroundings_stay(token):
    assert redact(f"refused ({token}) at 12:30") == "refused ([redacted]) at 12:30"


@pytest.mark.parametrize("form", FORMS)
def test_a_named_credential_is_masked(form):
    masked = redact(form.format(BODY))
    assert "Zq9" not in masked and "[redacted]" in masked


def test_ordinary_text_stays():
    text = "429 Too Many Requests: chat -1001234567890 at https://host:8443/a@b, max_tokens=5, task-0123456789abcdefgh"
    assert redact(text) == text


def test_json_is_masked_by_key_and_by_content():
    value = {"Password": 1234, "usage": {"tokens": 5}, "log": [f"got xoxb-{BODY}", None]}
    assert redact(value) == {"Password": "[redacted]", "usage": {"tokens": 5}, "log": ["got [redacted]", None]}
    value["log"].append(value)
    with pytest.raises(errors.LimitExceeded):
        redact(value)


@settings(max_examples=500)
@given(st.lists(st.sampled_from([*TOKENS, *FORMS, "token", "=", ":", " ", '"', "'", "Bearer ", "://", "@", "a", "\\"])))
def test_masking_again_changes_nothing(pieces):
    once = redact("".join(pieces))
    assert redact(once) == once


@pytest.mark.parametrize(
    "piece", ["eyJ", "eyJaaaaaa.", "1", "://a:", 'token="', "-----BEGIN PRIVATE KEY-----", "sk-", "M"]
)
def test_a_megabyte_of_near_misses_is_got_through(piece):
    assert redact(piece * (1_000_000 // len(piece)) + " password=" + BODY).count(BODY) == 0
