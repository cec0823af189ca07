"""The benchmark still runs. Its figures are not judged."""

from tests.benchmarks import long_run


def test_it_prints_a_row_for_each_stretch(capsys):
    long_run.main(["--steps", "10"])
    rows = capsys.readouterr().out.splitlines()[1:11]
    assert [int(row.split()[0]) for row in rows] == list(range(1, 11))
