"""What the WebGPU engine runs: its dtypes, its part of the array allowlist, and how a WGSL kernel is called."""

from collections.abc import Mapping
from typing import Any, Final

from ...errors import Error, Unsupported, blended
from . import exact

REQUIREMENT, VERSION = "wgpu>=0.33,<0.34", "0.33."

DTYPES: Final = {"f": "float32", "i": "int32", "b": "bool"}  # by NumPy's kind
_ACCEPTED = (*DTYPES.values(), "float64", "int64")  # the borrower decides where 32 bits may stand for these
INT32 = range(-(2**31), 2**31)

MAX_AXES = 16  # so that every operand's strides fit in one dispatch's parameters
MAX_ELEMENTS = 2**31 - 1  # a shader counts in 32 bits
MAX_SOURCE_BYTES = 200_000  # of a kernel, which must fit in one template

UFUNCS = """abs absolute acos acosh add arccos arccosh arcsin arcsinh arctan arctan2 arctanh asin asinh atan atan2 atanh
    bitwise_and bitwise_invert bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift bitwise_xor ceil conj
    conjugate copysign cos cosh deg2rad degrees divide equal exp exp2 expm1 fabs floor floor_divide fmax fmin fmod
    greater greater_equal hypot invert isfinite isinf isnan left_shift less less_equal log log10 log1p log2 logaddexp
    logical_and logical_not logical_or logical_xor maximum minimum mod multiply negative not_equal positive pow power
    rad2deg radians remainder right_shift rint sign signbit sin sinh sqrt square subtract tan tanh true_divide trunc
""".split()
_OTHERS = """allclose around array_equal clip divmod isclose nan_to_num reciprocal round where
    all amax amin any argmax argmin count_nonzero cumprod cumsum linalg.norm max mean min nanmean nansum prod ptp std
    sum trace var
    arange empty empty_like eye full full_like identity linspace meshgrid ones ones_like zeros zeros_like
    append astype column_stack concat concatenate copy diag diff dstack flatten hstack repeat roll stack tile tril triu
    vstack
    array_split ascontiguousarray asfortranarray atleast_1d atleast_2d atleast_3d broadcast_arrays broadcast_to diagonal
    dsplit expand_dims flip fliplr flipud hsplit matrix_transpose may_share_memory moveaxis permute_dims ravel real
    reshape rollaxis rot90 split squeeze swapaxes transpose view vsplit
    copyto flatnonzero getitem nonzero setitem take take_along_axis
    dot inner matmul outer tensordot vdot
    random.choice random.exponential random.normal random.permutation random.randint random.random_sample
    random.standard_exponential random.standard_normal random.state random.uniform
""".split()
TOTALS = ("cumprod", "cumsum", "nansum", "prod", "sum", "trace")  # of int32, NumPy's are int64
_EXACT = [exact.PREFIX + name for names in exact.TABLE["exact"].values() for name in names.split()]
NAMES = frozenset(UFUNCS + _OTHERS + _EXACT)

# Options of which it runs only some values.
_CHOICES: dict[str, dict[str, tuple[Any, ...]]] = {
    "diff": {"prepend": (), "append": ()},
    "linalg.norm": {"ord": (None, 1, 2, float("inf"), "fro")},
    "random.choice": {"p": ()},
    **{name: {"order": ("C", "F")} for name in ("flatten", "ravel", "reshape")},
}

# A kernel is compiled by one call, whose result is the first input of each launch.
COMPILE, LAUNCH = "wgsl.compile", "wgsl.launch"
READ, WRITE, UNIFORM = "r", "w", "u"  # what a kernel's binding is
UNIFORM_WORDS = 4  # sent for each uniform, which is at most a vec4


def lacking(what: str, familiar: str = "NotImplementedError") -> Error:
    advice = "Compute this step with NumPy, on a copy made with .get()."
    return blended(Unsupported, familiar, f"The WebGPU engine does not run {what}. {advice}")


def check_operation(name: str, options: Mapping[str, Any]) -> None:
    if name not in NAMES:
        raise lacking(name[:80])
    for option, choices in _CHOICES.get(name, {}).items():
        if option in options and options[option] not in choices:
            raise lacking(f"{name} with {'that ' if choices else ''}{option}")


def kind_of(dtype: str) -> str:
    """Return which of the engine's dtypes stands for one that a program names."""
    if dtype not in _ACCEPTED:
        message = f"The WebGPU engine has no dtype {dtype}. Convert the data to float32, int32 or bool."
        raise blended(Unsupported, "TypeError", message)
    return dtype[0]


def check_shape(shape: tuple[int, ...], elements: int) -> None:
    if len(shape) > MAX_AXES or max((elements, *shape)) > MAX_ELEMENTS:
        raise blended(
            Unsupported,
            "ValueError",
            f"The WebGPU engine cannot hold an array of shape {shape}: it takes at most {MAX_AXES} dimensions and "
            f"{MAX_ELEMENTS:,} elements. Work on it in parts.",
        )
