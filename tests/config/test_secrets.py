"""Which settings are secrets, and how `${env:NAME}` is filled in."""

import json

import pytest

from snugrl.config.secrets import expand_variables, holds_secret, redact, redact_command, scrub_secrets
from tests.errors import raises


@pytest.mark.parametrize(
    "arguments",
    [
        *({name: "hunter2"} for name in ("token", "HF_TOKEN", "apiKey", "api-key", "db_password", "authtoken", "key")),
        {"aws_secret_access_key": "hunter2"},
        {"openai_key": "sk-hunter2-0123"},
        {"server": {"login": [{"passwd": "hunter2"}]}},
        {"credentials": {"user": "me", "phrase": "hunter2"}},
        {"headers": {"Authorization": "Bearer hunter2"}},
        {"header": "Authorization: Bearer hunter2"},
        {"url": "postgres://me:hunter2@db.test/x"},
        {"url": "https://hunter2@git.test/x"},
        {"url": "https://sim.test/x?level=2&access_token=hunter2"},
        {"connection": "Server=db.test;Password=hunter2;"},
        {"json": '{"token": "hunter2"}'},
        {"launch": ["sim", "--token", "hunter2"]},
        {"launch": "sim --api-key hunter2 --fast"},
    ],
    ids=json.dumps,
)
def test_a_secret_is_hidden_in_settings_and_in_a_command(arguments):
    assert holds_secret({"env_args": arguments})
    assert "hunter2" not in str(redact({"env_args": arguments}))
    ((name, value),) = arguments.items()
    text = value if isinstance(value, str) else json.dumps(value)
    for word in (f"env_args.{name}={text}", f"env_args={json.dumps(arguments)}"):
        assert "hunter2" not in str(redact_command(["snugrl", word, f"--vary={word}"]))


@pytest.mark.parametrize(
    "arguments",
    [
        {"max_tokens": 4096, "token_limit": 4096, "pad_token": 0, "tokenizer": "bytes"},
        {"obs_key": "pixels", "keys": 3, "secret": True, "author": "me", "password": None},
        {"url": "https://sim.test:80/a@b?level=2"},
        {"token": "${env:TOKEN}", "url": "https://me:${env:WORD}@sim.test/?token=${env:TOKEN}"},
    ],
    ids=json.dumps,
)
def test_other_settings_are_shown(arguments):
    assert redact(arguments) == arguments
    assert not holds_secret(arguments)
    words = [f"env_args.{name}={value}" for name, value in arguments.items() if isinstance(value, str | int)]
    assert redact_command(words) == words


def test_a_message_loses_literal_secrets_and_those_of_variables(monkeypatch):
    monkeypatch.setenv("SIM_TOKEN", "swordfish")
    settings = {"env_args": {"password": "hunter2", "login": "${env:SIM_TOKEN}"}}
    assert scrub_secrets([{"error": "hunter2 or swordfish?"}], settings) == [{"error": "*** or ${env:SIM_TOKEN}?"}]


def test_variables_are_filled_in_as_text_at_any_depth(monkeypatch):
    monkeypatch.setenv("PIN", "007")
    assert expand_variables({"a": ["${env:PIN}", "x${env:PIN}", 1]}, "env_args.b") == {"a": ["007", "x007", 1]}


def test_an_unset_variable_is_named_with_its_setting(monkeypatch):
    monkeypatch.delenv("PIN", raising=False)
    with raises("variable_not_set", "env_args.token", "export PIN="):
        expand_variables("${env:PIN}", "env_args.token")


def test_a_wrappers_arguments_are_redacted_as_settings_are():
    text = "w.py:W(4, password='correct horse, battery', auth=('me', 'hunter2'), api_key=b'bytes123', size=(2, 2))"
    assert redact([text]) == ["w.py:W(4, password='***', auth=['***', '***'], api_key='***', size=[2, 2])"]
    assert redact(["w.py:W(size=(2,2), token='${env:T}')"]) == ["w.py:W(size=(2,2), token='${env:T}')"]
