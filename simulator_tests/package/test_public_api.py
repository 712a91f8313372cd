"""A program written against the last release keeps working."""

import pytest

from validation.api import record, reference

# Differences that no such program can meet. Empty this list after `make api-record`.
HARMLESS = [
    # Only KVCache.step can make a Step: the arguments were private objects.
    "nkilib.cache.Step.__init__: storage is gone",
    "nkilib.cache.Step.__init__: begin is gone",
    "nkilib.cache.Step.__init__: end is gone",
    "nkilib.cache.Step.__init__: manager is new and required",
    # The decode kernel takes more, so a large batch is cut into fewer calls.
    "nkilib.layers.Buckets.__init__: the default of max_decode_tokens was 128, and is 256",
    # None still means 2, except for so few tokens that they are run as one decode step.
    "nkilib run --chunks: the default was 2, and is None",
]


def test_the_last_releases_interface_is_kept():
    assert list(record.breaks(record.released(), record.current())) == HARMLESS


def _breaks(section, name, old, new):
    empty = {"names": {}, "commands": {"nkilib run": {}}}
    before, after = (
        {**empty, section: {**empty[section], **({} if entry is None else {name: entry})}}
        for entry in (old, new)
    )
    return list(record.breaks(before, after))


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("(a, b=1)", "(a=0, b=1, c=2, *, d=3)", None),
        ("(a, *, b=1)", "(a, b=1)", None),
        ("class(ValueError)", "class(SpecError, ValueError)", None),
        ("value", None, "is gone"),
        ("value", "(self)", "was value, and is (self)"),
        ("class(ValueError)", "class()", "no longer derives from ValueError"),
        ("(a, b=1)", "(a, c=1)", "b is gone"),
        ("(a, b=1)", "(a, c=2, b=1)", "b is no longer at position 1"),
        ("(a, b=1)", "(a, *, b=1)", "b is no longer at position 1"),
        ("(a)", "(a, /)", "a can no longer be passed by name"),
        ("(a=1)", "(a=2)", "the default of a was 1, and is 2"),
        ("(a=None)", "(a)", "the default of a was None, and is gone"),
        ("(a)", "(a, *, b)", "b is new and required"),
        ("(*args)", "(a=1, *args)", "*args is gone or has moved"),
        ("(**options)", "()", "**options is gone"),
    ],
)
def test_a_changed_name_is_judged(old, new, reason):
    assert _breaks("names", "f", old, new) == ([f"f: {reason}"] if reason else [])


FLAG = {"nargs": None, "default": "a", "required": False, "choices": ["a", "b"]}


@pytest.mark.parametrize(
    ("old", "new", "count"),
    [
        (FLAG, {**FLAG, "choices": ["a", "b", "c"], "nargs": "+"}, 0),
        (None, FLAG, 0),
        (None, {**FLAG, "required": True}, 1),
        (FLAG, None, 1),
        (FLAG, {**FLAG, "choices": ["a"]}, 1),
        (FLAG, {**FLAG, "nargs": 0}, 1),
        (FLAG, {**FLAG, "default": "b"}, 1),
        (FLAG, {**FLAG, "required": True}, 1),
    ],
)
def test_a_changed_flag_is_judged(old, new, count):
    assert len(_breaks("commands", "nkilib run --mode", old, new)) == count


def test_the_reference_shows_kernels_and_fields_and_nothing_private(tmp_path):
    reference.build(tmp_path)
    kernels = (tmp_path / "nkilib/experimental/attention.html").read_text()
    assert "sliding_window" in kernels and "NKI kernel" not in kernels
    cache = (tmp_path / "nkilib/cache.html").read_text()
    assert "blocks from a pool" in cache and 'id="KVCache._' not in cache.replace(".__", "")
    assert not (tmp_path / "nkilib/kernels.html").exists()
