"""NVRTC compiles the kernels for real GPUs, and keeps their arrays in registers."""

import re
from itertools import product

import pytest

from rawa_accel._backends.base import KernelSpec, MatmulPrecision

cupy = pytest.importorskip("cupy")

from rawa_accel._backends.cupy.product import ROWS_PER_THREAD, ProductKernel  # noqa: E402
from rawa_accel._backends.cupy.runtime import NVRTC_OPTIONS  # noqa: E402
from rawa_accel._backends.cupy.tensor_cores import SplitKernel  # noqa: E402
from rawa_accel._backends.cupy.tiles import SYMMETRIC_CLASSES, BlockKernel, SymmetricKernel  # noqa: E402

EXPANDED, DIRECT, ROOT = SPECS = (
    KernelSpec(False, False),
    KernelSpec(False, True),
    KernelSpec(True, True),
)
# The two kinds of dot products from the tensor cores are read by the same code.
SCALED = [spec._replace(dots=MatmulPrecision.SPLIT) for spec in SPECS]
ALL_VARIANTS = [
    SplitKernel(MatmulPrecision.SPLIT),
    SplitKernel(MatmulPrecision.COARSE),
    *(BlockKernel(32, spec) for spec in SCALED),
    *(
        ProductKernel(32, spec, *each, from_gram)
        for spec, each, from_gram in product(SCALED, ROWS_PER_THREAD[32].items(), (False, True))
    ),
    *(BlockKernel(*each) for each in product(ROWS_PER_THREAD, SPECS)),
    *(SymmetricKernel(bits, each) for bits in ROWS_PER_THREAD for each in SYMMETRIC_CLASSES[bits]),
    *(
        ProductKernel(bits, spec, classes, *shape)
        for bits, spec in product(ROWS_PER_THREAD, SPECS)
        for classes, rows in ROWS_PER_THREAD[bits].items()
        for shape in sorted({(rows, False), (rows, True), (1, False)})
    ),
]
# Each kernel and each branch of it, at the sizes that need the most registers.
LARGEST_VARIANTS = [
    ProductKernel(32, EXPANDED, 10, 8, False),
    ProductKernel(32, SCALED[-1], 10, 8, True),
    ProductKernel(32, SCALED[-1], 10, 8, False),
    ProductKernel(64, ROOT, 10, 4, False),
    BlockKernel(32, SCALED[-1]),
    SymmetricKernel(32, SYMMETRIC_CLASSES[32][-1]),
    SplitKernel(MatmulPrecision.SPLIT),
]


def get_variant_id(value):
    return f"{type(value).__name__}{value[:]}".replace(" ", "") if value in ALL_VARIANTS else None


def compile_cubin(source, architecture):
    """Return the machine code and the assembler's log. CuPy always adds -ftz=true."""
    nvrtc = cupy.cuda.nvrtc
    program = nvrtc.createProgram(source, "kernel.cu", [], [])
    flags = [*NVRTC_OPTIONS, "-ftz=true", f"-arch={architecture}", "--ptxas-options=-v"]
    try:
        nvrtc.compileProgram(program, flags)
        return nvrtc.getCUBIN(program), nvrtc.getProgramLog(program)
    except nvrtc.NVRTCError as error:
        raise AssertionError(nvrtc.getProgramLog(program)) from error
    finally:
        nvrtc.destroyProgram(program)


def assert_no_spills(variant, architecture):
    try:
        cupy.cuda.nvrtc.getVersion()
    except Exception as error:
        pytest.skip(f"NVRTC is missing: {error}")
    for program in variant.get_programs():
        code, log = compile_cubin(program.build_source(), architecture)
        assert code.startswith(b"\x7fELF")
        assert "warning" not in log
        for statistic in ("bytes stack frame", "bytes spill stores", "bytes spill loads"):
            assert set(re.findall(rf"(\d+) {statistic}", log)) == {"0"}, log


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
@pytest.mark.parametrize("variant", LARGEST_VARIANTS, ids=get_variant_id)
def test_largest_variants_compile_without_spills(variant, architecture):
    assert variant in ALL_VARIANTS
    assert_no_spills(variant, architecture)


def test_product_compiles_without_async_copy():
    assert_no_spills(ProductKernel(32, EXPANDED, 4, 8, False), "sm_75")


@pytest.mark.exhaustive
@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
@pytest.mark.parametrize(
    "variant", [each for each in ALL_VARIANTS if each not in LARGEST_VARIANTS], ids=get_variant_id
)
def test_remaining_variants_compile_without_spills(variant, architecture):
    assert_no_spills(variant, architecture)
