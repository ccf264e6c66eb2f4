"""Plans and compiles the CUDA kernel for GPUs that are made up. It mirrors kernels/cuda/plan.h."""

import ctypes

from fusion_pass import MissingRuntimeError
from fusion_pass.kernels.cuda.driver import call
from fusion_pass.kernels.cuda.offline import Limits, record

KB = 1024
HALF, BFLOAT, TF32, SPLIT_TF32 = range(4)
F32, F16, BF16 = range(3)
PER_ROW, PER_KEY, DENSE = 1, 2, 3
AMPERE, DECODE, HOPPER = range(3)

_INT = ctypes.c_int
TermFeatures = record(
    ("action left right absolute offset slopes bias bias_type mask", _INT),
    ("labels table table_type key_index regions slots", _INT),
)
Features = record(
    ("operands output_type head_size value_size aligned prescaled", _INT),
    ("lengths key_type value_type quantised softcap term_count", _INT),
    ("terms", TermFeatures * 8),
)
Sizes = record(("batch kv_heads group queries keys", ctypes.c_int64))
Tiling = record(
    ("path threads rows keys slice chunk stages query_stages", _INT),
    ("shared_bytes resident", _INT),
)
Grid = record(("units pack rows row_tiles key_tiles splits items section", _INT))
Plan = record(("tiling", Tiling), ("grid", Grid), ("blocks worth_surveying is_short_band", _INT))

GPUS = {
    "sm_80": Limits(80, 108, 163 * KB, 164 * KB, 40 * KB * KB, False),
    "sm_86": Limits(86, 28, 99 * KB, 100 * KB, 3 * KB * KB, False),
    "sm_90": Limits(90, 132, 227 * KB, 228 * KB, 50 * KB * KB, True),
    "sm_120": Limits(120, 170, 99 * KB, 100 * KB, 96 * KB * KB, False),
}
PREFILL, DECODING = Sizes(4, 8, 4, 4096, 4096), Sizes(8, 8, 4, 1, 8192)


def features(size, *terms, operands=HALF, **fields):
    stored = {HALF: F16, BFLOAT: BF16}.get(operands, F32)
    defaults = {"output_type": stored, "value_size": size, "aligned": size % 8 == 0}
    defaults |= dict.fromkeys(("key_type", "value_type"), fields.get("output_type", stored))
    return Features(
        operands=operands,
        head_size=size,
        term_count=len(terms),
        terms=(TermFeatures * 8)(*(TermFeatures(**term) for term in terms)),
        **defaults | fields,
    )


def _call(name, *arguments):
    try:
        call(name, *(x if isinstance(x, int) else ctypes.byref(x) for x in arguments))
    except MissingRuntimeError as error:
        raise RuntimeError(str(error)) from error


def plan(wanted, sizes, limits):
    _call("FusionPassPlanCuda", wanted, sizes, limits, result := Plan())
    return result


def compile_variant(wanted, sizes, limits):
    """The compiler's log, or None if the variant was in the cache."""
    tiling, log = plan(wanted, sizes, limits).tiling, ctypes.c_char_p()
    _call("FusionPassCompileCuda", wanted, tiling, limits.capability, log)
    return None if log.value is None else log.value.decode()
