"""C++ only warns of a path that returns nothing, and the kernel would then use an undefined value."""

import inspect

import pytest

import fusedfp8


def this_line():
    return inspect.currentframe().f_back.f_lineno


def unchanged(x):
    return x


def unchanged_with_factor(x):
    return x, x.new_ones(len(x), 1)


def assert_refused_at(line, op):
    with pytest.raises(fusedfp8.CompileError, match=rf"test_missing_return\.py\({line}\): error.*return"):
        fusedfp8.precompile([(128, 128)], **{op.stage: [op()]}, workers=1, progress=False)


def test_an_epilogue():
    assert_refused_at(this_line(), fusedfp8.epilogue(cuda="if (x > 0) return x;")(unchanged))


def test_a_prologue():
    assert_refused_at(this_line(), fusedfp8.prologue(cuda="if (x > 1) return x;")(unchanged))


def test_a_return_without_a_value():
    assert_refused_at(this_line(), fusedfp8.epilogue(cuda="if (x > 2) return x; return;")(unchanged))


def test_a_longer_body_is_refused_at_its_end():
    define = fusedfp8.epilogue(
        cuda="""
        if (x > 3) return x;
        if (x < 3) return -x;
        """
    )
    assert_refused_at(this_line() - 3, define(unchanged))


def test_a_term():
    define = fusedfp8.prologue(cuda="return x;", term="if (x > 4) return x;", factor="return sum;")
    assert_refused_at(this_line() - 1, define(unchanged_with_factor))


def test_a_factor():
    define = fusedfp8.prologue(cuda="return x;", term="return x;", factor="if (sum > 0) return sum;")
    assert_refused_at(this_line() - 1, define(unchanged_with_factor))
