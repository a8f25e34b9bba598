"""The files on their own, against values that AIMET 2.42 gave."""

import json
from pathlib import Path

import numpy as np
import pytest

import itc_mlir as itc
from itc_mlir.exporters.encodings.ranges import read_ranges
from itc_mlir.exporters.encodings.reading import read_encodings
from itc_mlir.exporters.encodings.writing import encodings_text
from itc_mlir.transforms.handover.encoding import Encoding, Port
from itc_mlir.transforms.handover.grids import fitted

DATA = Path(__file__).parent / "data"
BLOCKS = [[0.7, -0.3, 1.4, 0.6], [-0.4, 0.1, -3.2, 2.0]], "int4", [[7, -3, 7, 3], [-8, 2, -8, 5]]
ACTIVATION = [-1, 0, 3, 9], "uint8", [0, 64, 255, 255]
TENSORS = {
    "act": ACTIVATION,
    Port("fc", "input", 1): ACTIVATION,
    "fc.weight": ([[1.27, -0.5], [-2.56, 1.0]], "int8", [[127, -50], [-128, 50]]),
    "w": BLOCKS,
    "w_lpbq": BLOCKS,
}


def integers_of(path):
    encodings, found = read_encodings(path), {}
    assert not encodings.problems
    for name, encoding in (encodings.activations | encodings.parameters).items():
        values = np.array(TENSORS[name][0], np.float32)
        integers = fitted(encoding, values.shape, name).integers(values)
        found[name] = (TENSORS[name][0], str(integers.dtype), integers.astype(int).tolist())
    return found


@pytest.mark.parametrize(
    ("range_", "symmetric", "scale", "offset", "ends"),
    [
        ((-1, 3), False, 0.01568628, -64, (-1.003922, 2.996078)),
        ((0.5, 2), False, 0.00784314, 0, (0, 2)),
        ((-2, -0.5), False, 0.00784314, -255, (-2, 0)),
        ((0, 0), False, 1.1920929e-7, 0, (0, 3.0398e-5)),
        ((-1, 3), True, 0.02362205, -128, (-3.023622, 3)),
        ((-2.56, 1), True, 0.02, -128, (-2.56, 2.54)),
    ],
)
def test_from_a_range_to_a_grid(range_, symmetric, scale, offset, ends):
    encoding = Encoding.of_range(*range_, 8, symmetric)
    assert encoding.scale == pytest.approx(scale, rel=1e-6)
    assert -encoding.zero_point == offset
    np.testing.assert_allclose(encoding.ends, ends, rtol=2e-5)


@pytest.mark.parametrize(
    ("version", "count"), [("0.6.1", 2), ("1.0.0", 4), ("2.0.0", 4), ("2.1.0", 1), ("torch", 1)]
)
def test_each_version_however_it_was_saved(version, count, tmp_path):
    clean = DATA / f"{version}.encodings"
    found = integers_of(clean)
    assert len(found) == count
    assert found == {name: TENSORS[name] for name in found}
    messy = clean.read_text().replace("\n", "\r\n\r\n").replace("64", "64.0").replace("-8", "-8.0")
    (tmp_path / "messy").write_bytes(messy.encode("utf-8-sig"))
    assert integers_of(tmp_path / "messy") == found


@pytest.mark.parametrize("version", ["0.6.1", "1.0.0", "2.0.0"])
def test_writing_spells_what_aimet_does(version):
    def parsed(text):
        document = json.loads(text, parse_float=lambda number: float(f"{float(number):.5g}"))
        return {key: item[:2] if isinstance(item, list) else item for key, item in document.items()}

    source = DATA / f"{version}.encodings"
    assert parsed(encodings_text(read_encodings(source), version)) == parsed(source.read_text())


def changed(folder, version, old, new):
    text = (DATA / f"{version}.encodings").read_text()
    assert old in text
    (folder / "changed").write_text(text.replace(old, new, 1))
    return folder / "changed"


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        ('"version": "0.6.1",', "", None),
        ('"dtype": "int", ', "", None),
        (', "scale": 0.01568628, "offset": -64', "", None),
        ('"min": -1.003922, "max": 2.996078', '"min": -1, "max": 3', None),
        ('"offset": -64', '"offset": 64', "'act': offset 64 is positive"),
        ('"max": 2.996078', '"max": 2.9', "'act': scale 0.0156863 and offset -64 span"),
    ],
)
def test_old_and_edited_entries(old, new, problem, tmp_path):
    encodings = read_encodings(changed(tmp_path, "0.6.1", old, new))
    assert [problem in one for one in encodings.problems] == ([True] if problem else [])
    assert encodings.activations["act"].zero_point == 64
    assert encodings.activations["act"].scale == pytest.approx(4 / 255)


@pytest.mark.parametrize(
    ("version", "old", "new", "message"),
    [
        ("0.6.1", "-128}]}}", "-1", "cut short .* 'fc.weight'"),
        ("1.0.0", "16]}]}", "", "cut short .* 'w_lpbq'"),
        ("0.6.1", '"0.6.1"', '"3.0.0"', "version 3.0.0"),
        ("0.6.1", '"scale": 0.02', '"scale": 0', "'fc.weight': a scale must be a positive"),
        ("0.6.1", '"scale": 0.02', '"scale": NaN', "'fc.weight': scale must hold finite"),
        ("0.6.1", '"scale": 0.02', '"scale": 0.02, "scale": 1', "'scale' is given twice"),
        ("0.6.1", "-64", "-64.5", "'act': offset must be a whole"),
        ("0.6.1", "-64", "-340", "'act': zero is not on its 8-bit grid"),
        ("0.6.1", '"max": 2.996078', '"max": -2', "'act': min -1.00392 is above max -2"),
        ("0.6.1", '"True"', '"False"', "'fc.weight': its channels differ"),
        ("0.6.1", '"int"', '"float"', "'act': it asks for 8-bit floats"),
        ("1.0.0", "[-128, -128]", "[-128]", "'fc.weight': .* 2 scales and 1 offsets"),
        ("1.0.0", '"name": "w",', '"name": "act",', "'act' is given twice"),
        ("1.0.0", '"name": "w",', "", "entry 2 of param_encodings has no name"),
        ("1.0.0", '"bw": 4,', '"bw": 4, "zero_point_shift": [0.5],', "'w': zero_point_shift"),
        ("2.0.0", '"int8"', '"float8e4m3fn"', "'fc.weight': output_dtype is 'float8e4m3fn'"),
        ("2.0.0", ', "axis": 0', "", "'fc.weight': it has no axis"),
        ("2.0.0", "[0.05, 0.4]", "[0.05]", "'w': the lists of y_scale differ"),
        ("torch", '"input"', '"inputs"', "'fc' must be a list, or map"),
    ],
)
def test_a_faulty_entry_is_named(version, old, new, message, tmp_path):
    with pytest.raises(itc.ItcError, match=message):
        read_encodings(changed(tmp_path, version, old, new))


def test_ranges(tmp_path):
    text = '{"a.b": {"input": [-6, 5.5], "input2": [0, 1]},\r\n\r\n"c": {"output": [2, 3]}}'
    path = tmp_path / "act_dict.json"
    path.write_bytes(text.encode("utf-8-sig"))
    assert read_ranges(path) == {
        ("a.b", "input", 0): (-6, 5.5),
        ("a.b", "input", 1): (0, 1),
        ("c", "output", 0): (2, 3),
    }
    for faulty in (
        text[:-5],
        *(text.replace("[2, 3]", new) for new in ("[3, 2]", "[2, NaN]", "2")),
    ):
        path.write_text(faulty)
        with pytest.raises(itc.FormatError, match="entry 'c'"):
            read_ranges(path)
