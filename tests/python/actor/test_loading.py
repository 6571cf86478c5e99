import sys

import pytest

from sparrowrl import InvalidError
from sparrowrl._loading import load_function


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "my code").mkdir()
    (tmp_path / "my code" / "loaded_by_path.py").write_text("def f(): return 'path'")
    (tmp_path / "loaded_by_name.py").write_text("n = 1\nclass A:\n  def f(): return 'name'")
    (tmp_path / "broken_on_load.py").write_text("1 / 0")
    (tmp_path / "json.py").write_text("def loads(): pass")
    yield
    for name in ("loaded_by_path", "loaded_by_name"):
        sys.modules.pop(name, None)


def test_a_function_is_found_by_module_or_by_path():
    assert load_function("loaded_by_name:A.f")() == "name"
    assert load_function("my code/loaded_by_path.py:f")() == "path"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("loaded_by_name", "not of the form"),
        ("loaded_by_name:g", "has no g"),
        ("loaded_by_name:n", "not a function"),
        ("absent:f", "No module named 'absent'"),
        ("absent.py:f", "no file absent.py"),
        ("broken_on_load:f", "ZeroDivisionError"),
        ("json.py:loads", "another module is called json"),
    ],
)
def test_a_bad_name_says_why(name, message):
    with pytest.raises(InvalidError, match=message):
        load_function(name)
