"""Config files and KEY=VALUE arguments read as people mean them, or are refused by file and line."""

import codecs
import json
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from snugrl.config.yaml_file import dump_yaml, parse_value, read_yaml
from snugrl.errors import InputError
from tests.errors import raises
from tests.helpers import settings_of

quick = settings(derandomize=True, database=None, deadline=None, max_examples=100)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("réglages à lire") / "my config.yaml"

    def read(content):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_yaml(path)

    return read


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *[("3e-4", 3e-4), ("1e6", 1e6), (".5", 0.5), ("-.inf", float("-inf"))],
        *[("010", 10), ("100_000", 100_000), ("0x10", 16), ("-3", -3)],
        *[("true", True), ("fAlSe", False), ("null", None), ("'1'", "1"), ('"true"', "true")],
        *[("[64,64]", [64, 64]), ("{a: 1}", {"a": 1}), ("[file.py:name]", ["file.py:name"])],
        *[("{a.py:f: 0.5}", {"a.py:f": 0.5}), ("{port: {index}}", {"port": "{index}"})],
        *[(text, text) for text in ("none", "no", "on", "1:30", "2024-01-01", "100k", "nan", "1.2.3", "gpu:0,1")],
        *[(text, text) for text in ("{index}", "port-{index}", "50{index}")],
    ],
)
def test_a_value_means_the_same_in_a_file_and_as_an_argument(read, text, value):
    assert repr(read(f"key: {text}\n")["key"]) == repr(parse_value(text)) == repr(value)


@pytest.mark.parametrize("text", ["a: b", "#x", "*x", "&x", "!x", "- a", "---", "a #b", "{index}.log", "it's", "|", ""])
def test_plain_text_in_an_argument_stays_text(text):
    assert parse_value(text) == text


@pytest.mark.parametrize(
    ("text", "code"),
    [
        *[(text, "invalid_yaml") for text in ("[64,64", "{a: 1", "'a", "'a': b", "{a:1}", "1e999")],
        ("{a: 1, a: 2}", "duplicate_key"),
        ("[" * 33 + "]" * 33, "config_too_deep"),
    ],
)
def test_a_malformed_argument_is_quoted_in_the_error(text, code):
    with raises(code, text[:20]):
        parse_value(text)


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("mark", "encoding"), [("", "utf-8"), ("\ufeff", "utf-8"), ("\ufeff", "utf-16-le"), ("\ufeff", "utf-16-be")]
)
def test_marks_and_line_ends_read_like_a_clean_file(read, mark, encoding, newline):
    text = "env: café\nnote: |\n  a\n  b\n".replace("\n", newline)
    assert read((mark + text).encode(encoding)) == {"env": "café", "note": "a\nb\n"}


@pytest.mark.parametrize("encoding", ["latin-1", "utf-16-le", "utf-16-be", "utf-32"])
def test_other_encodings_are_refused(read, encoding):
    with raises("config_encoding", "UTF-8"):
        read("env: café\n".encode(encoding))


@pytest.mark.parametrize("content", ["", "# nothing\n", "---\n", codecs.BOM_UTF8])
def test_an_empty_file_sets_nothing(read, content):
    assert read(content) == {}


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        ("algo:\n\tlr: 1\n", 2, "a tab"),
        ("a:\xa01\nb: 2\n", 2, "non-breaking space"),
        ("a: [1, 2\nb: 3\n", 2, "from line 1"),
        ("a: 1\n---\nb: 2\n", 2, "remove this `---`"),
        ("a: 1\nb: !!python/name:math.pi\n", 2, "tag '!!python/name:math.pi'"),
        ("a: !mine [1]\n", 1, "tag '!mine'"),
        ("a: !!int x\n", 1, "tag '!!int'"),
        ("# a list\n- 1\n", 2, "not a mapping"),
        ("false\n", 1, "not a mapping"),
        ("a:\n  1: x\n", 2, "key '1' is not text"),
        ("a: 1\nb: \x07\n", 2, "not allowed"),
        ('a: "\\UFFFFFFFF"\n', 1, "out of range"),
        ("%YAML 1.9\n---\na: 1\n", 1, "out of range"),
        ("a: !!binary eA==\n", 1, "tag '!!binary'"),
        ("a: !!set {x}\n", 1, "tag '!!set'"),
        ("a: 1\nb: *x\n", 2, "alias 'x'"),
        ("a: 1e999\n", 1, "too large"),
        pytest.param("a: " + "9" * 5000, 1, "too large", id="long number"),
        ("a: {current:0.5}\n", 1, "space after the colon"),
        ("a: 1\n<<: 3\n", 2, "list of mappings"),
        ("a: &x 1\nb: &x [*x]\n", 2, "inside its own value"),
    ],
)
def test_a_fault_is_named_with_its_file_and_line(read, text, line, words):
    with raises("invalid_yaml", f"my config.yaml, line {line}: ", words):
        read(text)


@pytest.mark.parametrize(
    "text", ["b: 2\na: hunter2\n'a': 3\n", "algo:\n  a: hunter2\n  a: 2\n", "<<: {b: 1}\na: hunter2\na: 2\n"]
)
def test_a_duplicate_key_is_named_with_both_lines_and_without_its_value(read, text):
    with raises("duplicate_key", "my config.yaml, line 3: ", "'a'", "line 2") as caught:
        read(text)
    assert "hunter2" not in str(caught.value)


def test_a_file_that_declares_yaml_1_1_reads_like_any_other(read):
    assert repr(read("%YAML 1.1\n---\na: [no, 010, 3e-4]\n")) == repr({"a": ["no", 10, 3e-4]})


def test_a_path_that_is_no_file_is_named(tmp_path):
    with raises("config_missing", "absent.yaml"):
        read_yaml(tmp_path / "absent.yaml")
    with raises("config_unreadable", "directory"):
        read_yaml(tmp_path)
    with raises("config_unreadable"):
        read_yaml(tmp_path / ("x" * 5000))


def test_standard_tags_are_obeyed(read):
    assert repr(read("a: !!str 1\nb: !!float 1\nc: !!seq [1]")) == repr({"a": "1", "b": 1.0, "c": [1]})


def test_own_keys_win_over_merged_ones_and_earlier_merges_over_later(read):
    data = read("a: &a {x: 1, y: 1}\nb: &b {y: 2, z: 2}\nc:\n  x: 3\n  <<: [*a, *b]\n")
    assert data["c"] == {"x": 3, "y": 1, "z": 2}


def test_an_alias_is_a_copy(read):
    data = read("a: &a {hidden: [64]}\nb: *a\n")
    data["a"]["hidden"].append(1)
    assert data["b"] == {"hidden": [64]}


def test_a_file_may_hold_one_mebibyte_and_no_more(read):
    assert read("a: 1\n#".ljust(2**20, "x")) == {"a": 1}
    with raises("config_too_large", "1 MiB"):
        read("a: 1\n#".ljust(2**20 + 1, "x"))


def test_values_may_nest_32_levels_and_no_more(read):
    deepest = "a: &a " + "[" * 31 + "]" * 31
    assert read(deepest)
    for text in ("a: " + "[" * 32 + "]" * 32, deepest + "\nb: [*a]", "a: " + "[" * 500_000):
        with raises("config_too_deep", "32"):
            read(text)


@pytest.mark.parametrize("form", ["[{}]", "{{<<: [{}]}}"])
def test_an_alias_explosion_is_refused(read, form):
    lines = ["l0: &l0 {" + ", ".join(f"k{n}: 1" for n in range(500)) + "}"]
    lines += [f"l{n + 1}: &l{n + 1} " + form.format(", ".join([f"*l{n}"] * 9)) for n in range(12)]
    with raises("too_many_values", "aliases"):
        read("\n".join(lines))


@pytest.mark.parametrize("text", ["a: [" + "1," * 100, "a: [" + "[]," * 100, "a:\n" + "-\n" * 100])
def test_values_past_the_limit_are_refused_before_the_rest_is_read(tmp_path, text):
    (tmp_path / "config.yaml").write_text(text)
    with raises("too_many_values", "config.yaml"):
        read_yaml(tmp_path / "config.yaml", max_values=50)


def test_a_dump_is_laid_out_as_a_person_would_write_it():
    hidden = [64, 64]
    text = dump_yaml({"net": {"hidden": hidden}, "env": "café", "again": hidden, "pair": (1e-5, "no")})
    assert text == "net:\n  hidden: [64, 64]\nenv: café\nagain: [64, 64]\npair: [1.0e-05, 'no']\n"


@pytest.mark.parametrize("value", [Path("x"), {1: "a"}, {1}])
def test_a_setting_that_could_not_be_read_back_is_refused(value):
    with raises("invalid_setting", "env_args.map"):
        settings_of("ppo", "CartPole-v1", env_args={"map": value})


def test_a_setting_from_python_may_nest_as_deep_as_a_file_and_no_deeper(read):
    deepest = json.loads("[" * 30 + "]" * 30)
    stored = dump_yaml(settings_of("ppo", "CartPole-v1", env_args={"map": deepest}).as_dict())
    assert read(stored)["env_args"] == {"map": deepest}
    with raises("config_too_deep", "env_args"):
        settings_of("ppo", "CartPole-v1", env_args={"map": [deepest]})


texts = st.text() | st.text("01e._-+xo:#<{}[], \n\x85")
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=6,
)


@quick
@given(st.dictionaries(texts, values, max_size=3))
@example({"<<": ["1e5", "3e-4", "tRuE", "09", "0o7", "{index}", "", "a.py:f", 1e-5, 1e22], "b": {"index": None}})
def test_a_dump_reads_back_exactly(read, data):
    assert repr(read(dump_yaml(data))) == repr(data)


SAMPLE = (
    b'%YAML 1.2\n---\nsteps: 1e6\nnet: &n {hidden: [64, 64]}\nalgo:\n  <<: *n\n  x: !!str "a\\u00e9"\n  y: |\n   z\n'
)
splices = st.tuples(
    st.integers(0, len(SAMPLE)),
    st.integers(0, 4),
    st.binary(max_size=3) | st.text("[]{}:,&*!|>'\"%#?-\\\t\n ", max_size=3).map(str.encode),
)


@quick
@given(st.lists(splices, max_size=3))
def test_mangled_bytes_give_settings_or_an_input_error(read, edits):
    content = bytearray(SAMPLE)
    for start, length, replacement in edits:
        content[start : start + length] = replacement
    try:
        assert isinstance(read(bytes(content)), dict)
    except InputError as error:
        assert edits
        assert "my config.yaml, line " in str(error)
