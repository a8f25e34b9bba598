import numpy as np
from support.small_models import python

import itc_mlir as itc
from itc_mlir.ir.storage import parse


def main(line):
    return f"func.func @main() {{\n{line}\nfunc.return\n}}"


def aliases(first, following, count):
    return "\n".join([first, *(following.format(new=n + 1, old=n) for n in range(count))])


HOSTILE = {
    "lists": ("#a = " + "[" * 100_000, "nested past"),
    "types": ("!a = " + "tuple<" * 100_000, "nested past"),
    "regions": ("module {" * 100_000, "nested past"),
    "literal": ("#a = dense<" + "[" * 100_000, "nested past"),
    "location": ("#a = loc(" + '"a"(' * 100_000, "nested past"),
    "alias chain": (aliases("#a0 = 1", "#a{new} = [#a{old}]", 5000), "nested past"),
    "alias bomb": (aliases("!a0 = f32", "!a{new} = tuple<!a{old}, !a{old}>", 50), "expand past"),
    "splat": (main("%c = itc.constant dense<1.0> : tensor<9000000000xf32>"), "expand past"),
    "hex splat": (main('%c = itc.constant dense<"0x00"> : tensor<9000000000xi8>'), "expand past"),
    "many splats": (aliases("", "#a{new} = dense<1> : tensor<99000000xi8>", 99), "expand past"),
    "elements": ("!a = tensor<4000000000x4000000000xf32>", "past the limit"),
    "empty but vast": ("!a = tensor<0x99999999999999999999xf32>", "past the limit"),
    "rank": (f"!a = tensor<{'1x' * 33}f32>", "over 32 axes"),
    "integer": ("#a = 1 : i99999999999", "past the limit"),
    "results": (main("%c:99999999999 = arith.constant 1 : i8"), "results"),
}


def test_hostile_files_are_refused_within_a_cap(tmp_path):
    script = """
        import resource, sys, itc_mlir as itc, itc_mlir.ir.storage
        from itc_mlir.transforms.quantization.recipe import Recipe
        used = int(open("/proc/self/statm").read().split()[0]) * 4096
        resource.setrlimit(resource.RLIMIT_AS, (used + (500 << 20),) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
        for path in sys.argv[1:]:
            try: print(type((Recipe.load if path.endswith(".json") else itc.load)(path)))
            except itc.FormatError as error: print(str(error).splitlines()[0])
    """
    cases = {f"{name}.mlir": case for name, case in HOSTILE.items()}
    cases["deep.json"] = ("[" * 100_000, "not valid JSON")
    cases |= {"vast.mlir": ("", "past the limit"), "vast.json": ("", "past the limit")}
    for name, (text, _) in cases.items():
        with open(tmp_path / name, "w") as file:
            file.write(text)
            file.truncate(len(text) or 20 << 30)
    printed = python(script, *(tmp_path / name for name in cases)).splitlines()
    for (name, (_, reason)), line in zip(cases.items(), printed, strict=True):
        assert name in line and reason in line.partition(name)[2]


def test_repeated_value_fills_its_tensor():
    type_ = "tensor<1000x3000xi16>"
    body = f"%c = itc.constant dense<-2> : {type_}\nfunc.return %c : {type_}"
    (result,) = itc.interpret(parse(f"func.func @main() -> {type_} {{ {body} }}"))
    assert result.shape == (1000, 3000) and np.all(result == -2)
