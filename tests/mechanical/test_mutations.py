"""Each mutation makes one small change inside a function."""

from tests.mechanical.mutations import apply, drawn, mutated, mutations_of

SOURCE = """
LIMIT = 3

def count(step):
    '''Text.'''
    total = 0
    total += 10
    if step < LIMIT:
        return total
    return step + 1
"""


def results(source):
    names = {}
    exec(compile(source, "a.py", "exec"), names)
    try:
        return [names["count"](step) for step in (2, 3)]
    except UnboundLocalError:
        return "raises"


def test_each_kind_of_mutation_changes_what_it_says():
    assert results(SOURCE) == [10, 4]
    found = {str(mutation): results(mutated(SOURCE, mutation)) for mutation in mutations_of("a.py", SOURCE)}
    assert found == {
        "a.py:6 drop: `total = 0` -> `pass`": "raises",
        "a.py:7 drop: `total += 10` -> `pass`": [0, 4],
        "a.py:8 flip: `step < LIMIT` -> `not step < LIMIT`": [3, 10],
        "a.py:8 bound: `step < LIMIT` -> `step <= LIMIT`": [10, 10],
        "a.py:10 bound: `step + 1` -> `step`": [10, 3],
    }


def test_the_seed_decides_the_order(tmp_path):
    (tmp_path / "loops").mkdir()
    (tmp_path / "loops/fit.py").write_text(SOURCE)
    (tmp_path / "elsewhere.py").write_text(SOURCE)
    assert drawn(tmp_path, 1) == drawn(tmp_path, 1) != drawn(tmp_path, 2)
    assert {mutation.path for mutation in drawn(tmp_path, 1)} == {"loops/fit.py"}


def test_a_function_that_exists_already_is_changed_in_place(tmp_path):
    path = tmp_path / "a.py"
    path.write_text("class Stack(list):\n    def push(self):\n        super().append(1)\n")
    names = {}
    exec(compile(path.read_text(), str(path), "exec"), names)
    stack = names["Stack"]()
    stack.push()
    (mutation,) = mutations_of("a.py", path.read_text())
    apply(mutation, path, [names["Stack"].push])
    stack.push()
    assert stack == [1]
