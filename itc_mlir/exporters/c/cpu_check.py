"""The function with which a C library asks whether the CPU has its target's instructions."""

from collections import defaultdict

import llvmlite.binding as llvm

from itc_mlir.support.errors import UnsupportedError
from itc_mlir.support.targets import ARM_FEATURES, Target, missing_features

_EAX, _EBX, _ECX = range(3)
_CPUID_BITS = {
    (1, 0, _ECX): {
        "sse3": 0,
        "ssse3": 9,
        "fma": 12,
        "sse4.1": 19,
        "sse4.2": 20,
        "osxsave": 27,
        "avx": 28,
        "f16c": 29,
    },
    (7, 0, _EBX): {
        "bmi": 3,
        "avx2": 5,
        "bmi2": 8,
        "avx512f": 16,
        "avx512dq": 17,
        "avx512bw": 30,
        "avx512vl": 31,
    },
    (7, 0, _ECX): {"avx512vnni": 11},
    (7, 1, _EAX): {"avxvnni": 4, "avx512bf16": 5},
}
"""For each leaf, subleaf and register."""
_SAVED_REGISTERS = {32: 0x06, 64: 0xE6}
"""For each vector width, the bits of XCR0 which say that the system preserves such registers."""

_Check = tuple[str, int]
"""Instructions that define the `i32` called `%word#`, and the bits that it must have."""


def cpu_check(target: Target) -> str:
    """Defines `@cpu_fits`. It stops at the first failure, since later checks need the earlier."""
    is_x86 = target.architecture == "x86_64"
    lines = ["declare i64 @getauxval(i64)", "define internal i1 @cpu_fits() #1 {", "entry:"]
    for number, (read, bits) in enumerate(_x86_checks(target) if is_x86 else _arm_checks(target)):
        test = (
            f"{read}\n%have# = and i32 %word#, {bits}\n%all# = icmp eq i32 %have#, {bits}\n"
            "br i1 %all#, label %passed#, label %unfit\npassed#:"
        )
        lines.append(test.replace("#", str(number)))
    return "\n".join([*lines, "ret i1 true", "unfit:", "ret i1 false", "}"])


def _x86_checks(target: Target) -> list[_Check]:
    if target.architecture in missing_features(target):
        raise UnsupportedError("a C library for x86-64 can only be written on x86-64")
    llvm.initialize_native_asmparser()
    place_of = {name: place for place, bits in _CPUID_BITS.items() for name in bits}
    masks = defaultdict[tuple[int, int, int], int](int)
    for name in ("osxsave", *target.features):
        masks[place_of[name]] |= 1 << _CPUID_BITS[place_of[name]][name]
    cpuid = '%read# = call { i32, i32, i32, i32 } asm "cpuid", "={ax},={bx},={cx},={dx},{ax},{cx}"'
    word = "%word# = extractvalue { i32, i32, i32, i32 } %read#"
    xgetbv = '%word# = call i32 asm sideeffect "xgetbv", "={ax},{cx},~{dx}"(i32 0)'
    return [
        *((f"{cpuid}(i32 {a}, i32 {c})\n{word}, {at}", bits) for (a, c, at), bits in masks.items()),
        (xgetbv, _SAVED_REGISTERS[target.vector_bytes]),
    ]


def _arm_checks(target: Target) -> list[_Check]:
    read = "%read# = call i64 @getauxval(i64 {})\n%word# = trunc i64 %read# to i32"
    return [
        (read.format(entry), 1 << bit)
        for entry, bit in map(ARM_FEATURES.__getitem__, target.features)
    ]
