"""The pass that expands sweeps: called directly, and seen in the IR that a document compiles to."""

import inspect

import pytest

from tracelang.compiler.sweeps.axes import find_item, group_along, make_axis, variables_of
from tracelang.compiler.sweeps.expand_sweeps import Expansion, evaluate_branch, expand_sweeps, raise_held_refusal
from tracelang.compiler.sweeps.swept import NO_POINT, Failed, Swept, map_values, select
from tracelang.errors import TracelangError, refusal
from tracelang.ir.printer import print_graph


def items_of(values):
    return {(value,): (value,) for value in values}


def sweep(order, name, values):
    """The variable of `sweep name in values`."""
    items = map_values(items_of, values)
    return variables_of(make_axis(order, (name,), items), items)[name]


def add(_, first, second):
    return first + second


def reciprocal(_, number):
    if number == 0:
        raise refusal("bad_value", "This divides by zero.", "Use another number.")
    return 1 / number


def test_two_sweeps_give_every_pair_in_the_order_that_they_were_declared():
    a, b = sweep(1, "a", [10, 20]), sweep(2, "b", [1, 2, 3])
    result = expand_sweeps(Expansion(), add, [b, a])
    assert [axis.name for axis in result.axes] == ["a", "b"]
    assert result.values == [11, 12, 13, 21, 22, 23]


def test_one_sweep_used_twice_gives_one_axis():
    a = sweep(1, "a", [10, 20])
    assert expand_sweeps(Expansion(), add, [a, a]).values == [20, 40]


def test_values_that_are_not_swept_give_a_plain_result():
    assert expand_sweeps(Expansion(), add, [(1,), (2,)]) == (1, 2)


def test_a_list_with_a_swept_item_is_a_plain_list_at_each_point():
    result = expand_sweeps(Expansion(), lambda _, items: items, [(0, (sweep(1, "a", [1, 2]), 3))])
    assert result.values == [(0, (1, 3)), (0, (2, 3))]


def test_a_dependent_sweep_has_only_its_own_points():
    first = sweep(1, "first", [0, 1])
    later = sweep(2, "later", map_values(lambda start: range(start, 2), first))
    result = expand_sweeps(Expansion(), lambda _, *pair: pair, [first, later])
    assert result.values == [(0, 0), (0, 1), NO_POINT, (1, 1)]
    assert group_along(result, (later.variable_of,)) == (first.axes, [{(0,): (0, 0), (1,): (0, 1)}, {(1,): (1, 1)}])


def test_an_item_is_found_by_its_label():
    axis = sweep(1, "a", [10, 20]).variable_of
    assert find_item(axis, [("a", 20)]) == 1
    with pytest.raises(TracelangError, match="never takes 1"):
        find_item(axis, [("a", 1)])


def test_a_refusal_names_its_point():
    with pytest.raises(TracelangError) as caught:
        expand_sweeps(Expansion(), reciprocal, [sweep(1, "a", [2, 0])])
    assert caught.value.fields["point"] == {"a": 0}


def test_a_refusal_in_a_branch_is_raised_only_if_its_point_takes_the_branch():
    a, state = sweep(1, "a", [2, 0]), Expansion()

    def reciprocal_where(*holds):
        condition = Swept(a.axes, holds)
        then = evaluate_branch(state, condition, lambda: expand_sweeps(state, reciprocal, [a]))
        assert isinstance(then.values[1], Failed)
        return raise_held_refusal(state, select(condition, then, -1))

    assert reciprocal_where(True, False).values == [0.5, -1]
    with pytest.raises(TracelangError, match="divides by zero"):
        reciprocal_where(False, True)


def ir_of(lab, body):
    return print_graph(lab.compiled(f'{body} to "x.json"').roots)


def test_a_sweep_compiles_to_its_points_written_out(lab):
    swept = ir_of(lab, 'sweep layer in [0, 1]\nsave x=run("the cat").mlp_output[layer] @ -1')
    assert swept == ir_of(lab, 'r = run("the cat")\nsave a=r.mlp_output[0] @ -1, b=r.mlp_output[1] @ -1')
    shown = [line.strip() for line in inspect.getdoc(expand_sweeps).splitlines() if line.strip().startswith("%")]
    assert swept.splitlines()[:-1] == shown


def test_a_sweep_that_a_value_does_not_use_adds_nothing(lab):
    read = 'save x=run("the cat").mlp_output[0] @ -1'
    assert ir_of(lab, f"sweep layer in [0, 1]\n{read}") == ir_of(lab, read)
