import numpy as np
import pytest

import lowgemm as lg
from lowgemm import reference
from lowgemm.cli.main import main


def test_info(capsys):
    assert main(["info"]) == 0
    assert f"isa {lg.kernels()[0].isa}" in capsys.readouterr().out


def test_explain_prints_the_plan_of_those_operands(capsys):
    assert main(["explain", "2", "300", "400", "--transpose-b"]) == 0
    plan = lg.plan(np.ones((2, 400), np.int8), np.ones((300, 400), np.int8).T)
    assert capsys.readouterr().out == f"{plan}\n"


@pytest.mark.parametrize("arguments", [["explain", "1", "-2", "3"], ["verify", "--kernel", "none"]])
def test_errors_are_one_message(arguments, capsys):
    assert main(arguments) == 2
    assert capsys.readouterr().err.startswith("lowgemm: ")


def test_verify_passes_and_reports_a_wrong_element(capsys, monkeypatch):
    arguments = ["verify", "--kernel", "portable_int8"]
    assert main(arguments) == 0
    assert "3 kernels right, 0 wrong" in capsys.readouterr().out

    def off_by_one(*args, right=reference.matmul, **options):
        result = right(*args, **options)
        result[2, 5] ^= 1
        return result

    monkeypatch.setattr(reference, "matmul", off_by_one)
    assert main(arguments) == 1
    assert "wrong; at (2, 5), got" in capsys.readouterr().out
