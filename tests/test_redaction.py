import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_recbench import redaction
from pytest_recbench.redaction import digested_arguments, masked_data, redact

KEY = "zq81xv7wkp30"


@pytest.fixture(autouse=True)
def _nothing_learnt(monkeypatch):
    monkeypatch.setattr(redaction, "_fragments", {})


@pytest.mark.parametrize(
    "words",
    [
        ["--wandb-key", KEY],
        [f"--hf_token={KEY}"],
        ["--apiKey", KEY],
        [f"+logger.wandb.api_key={KEY}"],
        ["--db", f"postgres://me:{KEY}@db/x"],
        [f"https://host/data?access_token={KEY}&part=1"],
    ],
)
def test_a_new_credential_is_the_same_benchmark_and_is_masked_everywhere(words):
    rotated = [word.replace(KEY, "another1234") for word in words]
    assert digested_arguments(words) == digested_arguments(rotated)
    assert redaction.learn_arguments(words) == [KEY]
    assert redact(f"rejected {KEY}.") == "rejected ***."


def test_an_identity_keeps_options_and_numbers_and_tells_other_values_apart():
    words = ["--max-tokens", "512", "--num-pass", "3", "--lr=1e-3", "-p", KEY]
    digested = digested_arguments(words)
    assert digested[:-1] == words[:-1]
    assert KEY not in digested[-1]
    assert digested != digested_arguments([*words[:-1], "other"])


WORDS = st.lists(st.one_of(st.text("ab-=:/@#*1 ", max_size=12), st.sampled_from(["--key", KEY])))


@given(WORDS)
def test_reading_a_stored_identity_again_changes_nothing(words):
    once = digested_arguments(words)
    assert digested_arguments(once) == once
    assert masked_data(masked_data(words)) == masked_data(words)


@pytest.mark.parametrize(
    "text",
    [
        f"cannot reach mysql://root:{KEY}@db:3306",
        f"Namespace(lr=0.1, wandb_key='{KEY}')",
        f'{{"password": "{KEY}"}}',
        f"host=db password={KEY} user=me",
        f"args=[--wandb-key, {KEY}]",
        f"Authorization: Bearer {KEY}{KEY}",
        f"hf_{KEY}{KEY}",
        f"HOME=/home/me\nWANDB_API_KEY={KEY}\n",
        f"db:\n  password: {KEY}\n",
    ],
)
def test_what_has_a_credentials_form_is_masked(text):
    assert KEY not in redact(text)


@pytest.mark.parametrize(
    "text",
    [
        'rows.sort(key="user_id")',
        "login(password=os.environ['X'])",
        "token = next(tokens)",
        "--label-key clicked --pass forward --eos-token <|endoftext|>",
        "hf_hub_download_with_retries(name)",
        "http://127.0.0.1:29500/path",
    ],
)
def test_code_is_left_alone(text):
    assert redact(text) == text


def test_a_credential_that_was_cut_short_is_masked(monkeypatch):
    monkeypatch.setenv("SERVICE_TOKEN", token := "0123456789abcdefghijklmnopqrstuvwxyz")
    redaction.learn_variables()
    assert redact(f"'{token[:13]}...{token[-13:]}'") == "'***...***'"


def test_a_workload_loses_its_credentials_alone():
    workload = {"data": "v1", "store": {"secret": KEY, "url": f"s3://a:{KEY}@b"}, "key": "id"}
    masked = {"data": "v1", "store": {"secret": "***", "url": "s3://a:***@b"}, "key": "id"}
    assert masked_data(workload) == masked
