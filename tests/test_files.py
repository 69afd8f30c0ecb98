from contextlib import nullcontext
from pathlib import Path

from snugrl.files import read_rows


def test_a_row_that_is_being_written_is_left_for_the_next_reader(monkeypatch):
    Path("rows").touch()
    monkeypatch.setattr(Path, "open", lambda *_: nullcontext([b'{"step": 1}\n', b'{"ste', b'p": 2}\n']))
    assert list(read_rows(Path("rows"))) == [{"step": 1}]
