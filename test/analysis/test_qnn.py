"""The files here are made up, in the layouts that QNN's tools write."""

import json
from pathlib import Path

import pytest
from support.edge_models import float_module

import itc_mlir as itc
from itc_mlir.analysis.profiling.qnn import qnn_profile
from itc_mlir.cli.main import main

TEXT, CSV = (Path(__file__).parent / "data" / name for name in ("qnn-viewer.txt", "qnn-ops.csv"))


def figures(measurements):
    return {
        (one.phase, one.name, one.op_id or one.unit): (one.overall, one.average, one.min, one.max)
        for one in measurements
    }


def test_text():
    profile = qnn_profile(TEXT)
    assert (profile.unit, profile.time) == ("cycles", 52000)
    assert figures(profile.ops) == {
        ("execute", "Input", 2): (None, 2000, None, 3000),
        ("execute", "blocks_0_conv_conv", 17): (None, 30000, None, 36000),
        ("execute", "blocks_0_conv_conv", 18): (None, 20000, None, 22000),
    }
    totals = figures(profile.totals)
    assert totals["init", "NetRun", "s"] == (0.041, None, None, None)
    assert totals["init", "Graph Optimizations", "s"] == (0.0007, None, None, None)
    assert totals["execute", "NetRun", "s"] == (None, 0.00091, None, 0.002)
    assert totals["execute", "Accelerator (execute) time", "cycles"][1] == 52000
    assert totals["execute", "Accelerator (execute) time", "s"][1] == 0.0007
    assert totals["execute", "Accelerator (execute excluding wait) time", "s"][1] == 0.00065


def test_csv():
    profile = qnn_profile(CSV)
    assert [kernel.time for kernel in profile.kernels] == [100, 650, 250]
    assert figures(profile.ops)["execute", "fc/linear_3", 12] == (None, 250, 200, 300)
    assert figures(profile.totals) == {
        ("finalize", "QNN (finalize) time", "s"): (0.005, None, None, None),
        ("finalize", "Graph Optimizations", "s"): (0.0004, None, None, None),
        ("execute", "Number of HVX threads used", "count"): (None, 2, 2, 2),
        ("execute", "Accelerator (execute) time", "cycles"): (None, 1000, 900, 1100),
        ("execute", "Accelerator (execute) time", "s"): pytest.approx((None, 4e-5, 3e-5, 5e-5)),
    }


@pytest.mark.parametrize("clean", [TEXT, CSV])
def test_a_messy_file_reads_like_a_clean_one(clean, tmp_path):
    text = "Profile of a model,,\n\n" + clean.read_text().replace(",", ", ")
    (tmp_path / "messy").write_bytes(text.replace("\n", "\r\n\r\n").encode("utf-8-sig"))
    assert qnn_profile(tmp_path / "messy") == qnn_profile(clean)


def test_columns_are_found_by_name(tmp_path):
    rows = [";".join(reversed(line.split(","))) for line in CSV.read_text().splitlines()]
    (tmp_path / "turned").write_text("\n".join(rows))
    assert qnn_profile(tmp_path / "turned") == qnn_profile(CSV)


@pytest.mark.parametrize(
    ("clean", "last", "message"),
    [
        (TEXT, "OpId_18 (cycles): 22", r":35: 'blocks_0_conv_conv:OpId_18 .* number and a unit"),
        (TEXT, "36000  cycles\n", "cut short: 'blocks_0_conv_conv' has no max"),
        (TEXT, "Time Scale", "holds no measurements"),
        (CSV, "NODE,800,CYC", ":14: the row '0,NODE,800,CYC' is cut short"),
        (CSV, "800,CYCLES,BACKEND,SUB-EVENT,/blocks/bl", "last inference stops at '/blocks/bl'"),
    ],
)
def test_a_truncated_file(clean, last, message, tmp_path):
    (tmp_path / "cut").write_text("".join(clean.read_text().partition(last)[:2]))
    with pytest.raises(itc.FormatError, match=message):
        qnn_profile(tmp_path / "cut")


@pytest.mark.parametrize(
    ("clean", "old", "new", "message"),
    [
        (TEXT, "0.002 s", "0.0002 s", "'NetRun' are out of order"),
        (TEXT, "OpId_18 (cycles): 20000", "OpId_17 (cycles): 20000", "OpId_17 .* is given twice"),
        (TEXT, "910 us", "910 weeks", "'NetRun' has the unknown unit 'weeks'"),
        (CSV, "300", "-3", "'fc/linear_3.* has '-3'"),
        (CSV, ",Time,", ",Value,", "the header lacks time"),
    ],
)
def test_a_contradictory_file(clean, old, new, message, tmp_path):
    (tmp_path / "bad").write_text(clean.read_text().replace(old, new))
    with pytest.raises(itc.FormatError, match=message):
        qnn_profile(tmp_path / "bad")


def test_the_command_speaks_in_pytorchs_names(tmp_path, capsys):
    itc.save(float_module("cnn"), model := tmp_path / "m.mlir")
    for path, modules in [
        (TEXT, [[], *[["blocks.0.conv", "blocks.0.norm"]] * 2]),
        (CSV, [[], ["blocks.1.conv", "blocks.1.norm"], ["fc"]]),
    ]:
        command = ["profile", "--from-qnn", str(path), "--json", str(tmp_path / "p.json")]
        assert main([*command, str(model)]) == 0
        kernels = json.loads((tmp_path / "p.json").read_text())["kernels"]
        assert [kernel["modules"] for kernel in kernels] == modules
    assert main(["profile", "--from-qnn", str(CSV)]) == 0
    assert "total: 1,000.0 cycles" in capsys.readouterr().out
    assert main(["profile"]) == 1
