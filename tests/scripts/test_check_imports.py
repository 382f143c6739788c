"""The lint that keeps imports pointing one way."""

import pytest
from check_imports import ROOT, circle_in

LIB = "mod a;\nmod b;\npub use a::{First, make};\npub struct Settings(b::Second);\n"


@pytest.mark.parametrize(
    ("path", "code", "circle"),
    [
        ("b.rs", "use std::fmt;", set()),
        ("b.rs", "use crate::a::First;", {"a", "b"}),
        ("b.rs", "fn f() { super::a::make() }", {"a", "b"}),
        ("b/inner.rs", "use super::super::{b::{Second, Third}, First};", {"a", "b"}),
        ("b/inner.rs", "use super::a;", set()),
        ("b/mod.rs", "use crate::Settings;", {ROOT, "b"}),
        ("b.rs", '// crate::a\nconst TEXT: &str = "crate::a";', set()),
        ("b.rs", "#[cfg(test)]\nmod tests {\n    use crate::a;\n}\n", set()),
    ],
)
def test_a_circle_is_found_however_it_is_spelled(tmp_path, path, code, circle):
    for name, text in {"lib.rs": LIB, "a.rs": "use crate::b::Second;", path: code}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    assert set(circle_in(tmp_path)) == circle
