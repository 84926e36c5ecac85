import json
import re
from xml.etree import ElementTree

import numpy as np
import pytest
from support import python

import lowgemm as lg
from lowgemm import reference
from lowgemm.cli.main import main


def test_info(capsys):
    assert main(["info"]) == 0
    assert f"isa {lg.kernels()[0].isa}" in capsys.readouterr().out


def test_explain_prints_the_plan_of_those_operands(capsys):
    arguments = ["explain", "2", "300", "400", "--transpose-b"]
    assert main([*arguments, "--all"]) == 0
    plan = lg.plan(np.ones((2, 400), np.int8), np.ones((300, 400), np.int8).T)
    assert capsys.readouterr().out == f"{plan}\n"
    assert main(arguments) == 0
    listed = [line.split()[0] for line in capsys.readouterr().out.splitlines()[2:]]
    assert listed[0] == plan.kernel.name
    assert {name.split("_")[1] for name in listed} <= {"int8", "int7", "bits"}


@pytest.mark.parametrize("bits", ["8", "4"])
def test_explain_takes_a_layer(capsys, bits):
    assert main(["explain", "2", "300", "400", "--linear", "--bits", bits]) == 0
    problem, chosen, *others = capsys.readouterr().out.splitlines()
    assert "float32 (row-major, quantizing)" in problem
    assert f"int{bits} (packed)" in problem
    assert "_stream," in chosen
    assert all(re.search("_(stream|paired|centred|split) ", line) for line in others)


@pytest.mark.parametrize("arguments", [["explain", "1", "-2", "3"], ["verify", "--kernel", "none"]])
def test_errors_are_one_message(arguments, capsys):
    assert main(arguments) == 2
    assert capsys.readouterr().err.startswith("lowgemm: ")


def test_bench_writes_its_figures_and_a_chart(tmp_path):
    files = {name: tmp_path / name for name in ("json", "chart")}
    arguments = ["bench", "tiny", *(f"--{name}={path}" for name, path in files.items())]
    assert "10x50x20" in python(f"from lowgemm.cli.main import main; main({arguments})")
    figures = json.loads(files["json"].read_text())
    assert all(0 < row["floor"] < row["seconds"] for row in figures["shapes"])
    texts = [node.text for node in ElementTree.parse(files["chart"]).iter()]
    assert f"{figures['jobs']['tiny']:.2f}x" in texts


def test_verify_passes_and_reports_a_wrong_element(capsys, monkeypatch):
    arguments = ["verify", "--kernel", "portable_int8"]
    assert main(arguments) == 0
    assert "6 kernels right, 0 wrong" in capsys.readouterr().out

    def off_by_one(*args, right=reference.matmul, **options):
        result = right(*args, **options)
        result[0, 5] ^= 1
        return result

    monkeypatch.setattr(reference, "matmul", off_by_one)
    assert main(arguments) == 1
    assert "wrong; at (0, 5), got" in capsys.readouterr().out
