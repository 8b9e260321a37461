"""The allowlist of array operations. The borrower builds `gpu.xp` from it, and the lender runs nothing else.

Each entry maps a signature to the names that have it. A signature lists only what NumPy and CuPy both accept:

    required, sent by position  /  optional, sent by name  |  optional, accepted only by name

and marks what a parameter holds:

    @ an array     @@ a sequence of arrays     * arrays, one per argument     ! an array that is changed
    # an array or a number that varies between calls     ? a constant, or arrays      [ an index
    % a dtype, as any parameter of that name is

An unmarked parameter is a constant. No operation takes a file, a callback or strides.
"""

import functools
import itertools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ...errors import Unsupported
from . import exact
from .arguments import DTYPE
from .scipy_operations import PREFIX, TABLES


@dataclass(frozen=True, slots=True)
class Operation:
    name: str
    family: str  # decides how results are predicted
    required: tuple[str, ...]
    ordered: tuple[str, ...]  # every parameter that a program may give by position
    marks: dict[str, str]  # by parameter name
    operands: str  # the marks of the first parameters, as far as each takes one array or number

    @property
    def spreads(self) -> bool:
        return bool(self.required) and self.marks[self.required[-1]] == "*"

    def check(self, args: list[Any], kwargs: dict[str, Any]) -> None:
        """Hold a template's arguments to the signature."""
        count, required = len(args), len(self.required)
        if count != required and not (self.spreads and count >= required):
            raise Unsupported(f"It takes {required} arguments by position, not {count}.")
        for keyword in kwargs:
            if keyword not in self.marks or keyword in self.required:
                raise Unsupported(f"It takes no argument {keyword[:40]!r}. Update NearGPU on the lender.")
        for name, value in (*zip(self.required, args, strict=False), *kwargs.items()):
            if self.marks[name] == "%" and not (isinstance(value, list) and len(value) == 2 and value[0] == DTYPE):
                raise Unsupported(f"Its {name} must be a numeric or bool dtype.")


_UFUNC = "/ !out | dtype casting"

_TABLE: dict[str, dict[str, str]] = {
    "elementwise": {
        f"#x {_UFUNC}": """abs absolute acos acosh arccos arccosh arcsin arcsinh arctan arctanh asin asinh atan atanh
            bitwise_count bitwise_invert bitwise_not cbrt ceil conj conjugate cos cosh deg2rad degrees exp exp2 expm1
            fabs floor invert isfinite isinf isnan log log10 log1p log2 logical_not negative positive rad2deg radians
            reciprocal rint sign signbit sin sinh sqrt square tan tanh trunc""",
        f"#x1 #x2 {_UFUNC}": """add arctan2 atan2 bitwise_and bitwise_left_shift bitwise_or bitwise_right_shift
            bitwise_xor copysign divide equal float_power floor_divide fmax fmin fmod gcd greater greater_equal
            heaviside hypot lcm ldexp left_shift less less_equal logaddexp logaddexp2 logical_and logical_or
            logical_xor maximum minimum mod multiply nextafter not_equal pow power remainder right_shift subtract
            true_divide""",
        "@x": "fix frexp modf sinc i0 isneginf isposinf isreal iscomplex",
        "#x1 #x2": "divmod",
        "@z / deg": "angle",
        "@a / decimals !out": "round around",
        "@a #a_min #a_max / !out": "clip",
        "@condition #x #y": "where",
        "@a #b / rtol atol equal_nan": "isclose",
        "@x / | nan posinf neginf": "nan_to_num",
    },
    "reduction": {
        "@a / axis dtype !out keepdims": "sum prod mean nansum nanprod nanmean",
        "@a / axis dtype !out ddof keepdims": "std var nanstd nanvar",
        "@a / axis !out keepdims": "all any max min amax amin nanmax nanmin ptp",
        "@a / axis !out | keepdims": "argmax argmin",
        "@a / axis | keepdims": "nanargmax nanargmin median nanmedian",
        "@a / axis": "count_nonzero",
        "@a / axis @weights | keepdims": "average",
        "@x / ord axis keepdims": "linalg.norm",
    },
    "scan": {
        "@a / axis dtype !out": "cumsum cumprod nancumsum nancumprod",
        "@a / axis kind": "sort argsort",
        "@a kth / axis": "partition argpartition",
    },
    "alike": {
        "@a / order": "copy",
        "@a dtype / order": "astype",
        "@a / dtype order | shape": "empty_like ones_like zeros_like",
        "@a #fill_value / dtype order | shape": "full_like",
        "@a shift / axis": "roll",
        "@m / k": "tril triu",
        "@x / axes": "fft.fftshift fft.ifftshift",
    },
    # These return, or may return, views of their argument.
    "view": {
        "@a [index": "getitem",
        "@a shape / order": "reshape",
        "@a / order": "ravel",
        "@a dtype": "view",
        "@a / dtype": "ascontiguousarray asfortranarray",
        "@a / axes": "transpose permute_dims",
        "@a axis1 axis2": "swapaxes",
        "@a source destination": "moveaxis",
        "@a / axis": "squeeze flip",
        "@a axis": "expand_dims",
        "@a axis / start": "rollaxis",
        "@array shape": "broadcast_to",
        "@a / offset axis1 axis2": "diagonal",
        "@m / k axes": "rot90",
        "@a": "real imag fliplr flipud matrix_transpose",
        "@ary indices_or_sections / axis": "split array_split",
        "@ary indices_or_sections": "hsplit vsplit dsplit",
        "*arrays": "atleast_1d atleast_2d atleast_3d broadcast_arrays",
    },
    "in_place": {
        "!a [index #value": "setitem",
        "!dst #src / casting @where": "copyto",
        "!a #val / wrap": "fill_diagonal",
        "!a @ind @v / mode": "put",
        "!arr @indices #values axis": "put_along_axis",
        "!a @mask @values": "putmask place",
        "!a [index #values": "add.at subtract.at maximum.at minimum.at bitwise_and.at bitwise_or.at bitwise_xor.at",
    },
    "creation": {
        "shape / dtype order": "empty ones zeros",
        "shape #fill_value / dtype order": "full",
        "N / M k dtype": "eye tri",
        "n / dtype": "identity",
        "start stop step / dtype": "arange",
        "start stop / num endpoint | dtype": "linspace",
        "start stop / num endpoint base dtype": "logspace",
        "M": "bartlett blackman hamming hanning",
        "M beta": "kaiser",
        "n / d": "fft.fftfreq fft.rfftfreq",
    },
    "product": {
        "@x1 @x2 / !out": "matmul",
        "@a @b / !out": "dot outer",
        "@a @b": "inner vdot kron",
        "@a @b / axes": "tensordot",
        "subscripts *operands / | optimize": "einsum",
    },
    "joining": {
        "@@arrays / axis !out | dtype": "concatenate concat stack",
        "@@tup": "hstack vstack dstack column_stack",
    },
    "linalg": {
        "@a": "linalg.cholesky linalg.inv linalg.det linalg.slogdet",
        "@a / #rcond": "linalg.pinv",
        "@a n": "linalg.matrix_power",
        "@a @b": "linalg.solve",
        "@a / UPLO": "linalg.eigh linalg.eigvalsh",
        "@a / mode": "linalg.qr",
        "@a / full_matrices compute_uv": "linalg.svd",
    },
    "fft": {
        "@a / n axis norm": "fft.fft fft.ifft fft.rfft fft.irfft fft.hfft fft.ihfft",
        "@a / s axes norm": "fft.fft2 fft.ifft2 fft.rfft2 fft.irfft2 fft.fftn fft.ifftn fft.rfftn fft.irfftn",
    },
    # Methods of a RandomState on the lender, which random.state makes.
    "random": {
        "seed": "random.state",
        "@state / size": """random.random_sample random.standard_normal random.standard_exponential
            random.standard_cauchy""",
        "@state / #loc #scale size": "random.normal random.laplace random.logistic random.gumbel",
        "@state / #low #high size": "random.uniform",
        "@state / #mean #sigma size": "random.lognormal",
        "@state / #scale size": "random.exponential random.rayleigh",
        "@state / #lam size": "random.poisson",
        "@state #a #b / size": "random.beta",
        "@state #a / size": "random.weibull random.pareto random.power random.zipf",
        "@state #shape / size": "random.standard_gamma",
        "@state #dfnum #dfden / size": "random.f",
        "@state #dfnum #dfden #nonc / size": "random.noncentral_f",
        "@state #df #nonc / size": "random.noncentral_chisquare",
        "@state #left #mode #right / size": "random.triangular",
        "@state #mu #kappa / size": "random.vonmises",
        "@state #mean #scale / size": "random.wald",
        "@state #ngood #nbad #nsample / size": "random.hypergeometric",
        "@state #shape / #scale size": "random.gamma",
        "@state #df / size": "random.chisquare random.standard_t",
        "@state #n #p / size": "random.binomial random.negative_binomial",
        "@state #p / size": "random.geometric random.logseries",
        "@state low / high size dtype": "random.randint",
        "@state a / size replace @p": "random.choice",
        "@state n": "random.permutation",
    },
    # Each of these has a prediction of its own, or none.
    "other": {
        "@a / order": "flatten",
        "@a @indices / axis !out": "take",
        "@arr @indices axis": "take_along_axis",
        "@A reps": "tile",
        "@a repeats / axis": "repeat",
        "@v / k": "diag diagflat",
        "@a / offset axis1 axis2 dtype": "trace",
        "@a / n axis #prepend #append": "diff",
        "@array pad_width / mode | constant_values": "pad",
        "@a @v / side @sorter": "searchsorted",
        "@x @xp @fp / left right period": "interp",
        "*xi / | indexing sparse": "meshgrid",
        "@a #b / rtol atol equal_nan": "allclose",
        "@a1 @a2 / equal_nan": "array_equal",
        "@arr @values / axis": "append",
        "@a @b / axisa axisb axisc axis": "cross",
        "@a @v / mode": "convolve correlate",
        "@a": "nonzero flatnonzero argwhere sort_complex roots linalg.eig linalg.eigvals",
        "@ar / return_index return_inverse return_counts axis | equal_nan": "unique",
        "@x / @weights minlength": "bincount",
        "@a / ?bins range density @weights": "histogram",
        "@x @bins / right": "digitize",
        "@element @test_elements / assume_unique invert": "isin",
        "@ar1 @ar2": "union1d intersect1d setdiff1d setxor1d",
        "@a ?q / axis | method keepdims": "percentile quantile",
        "@m / @y rowvar bias ddof": "cov",
        "@x / @y rowvar": "corrcoef",
        "@f #spacing / | axis edge_order": "gradient",
        "@y / @x dx axis": "trapezoid",
        "@indices shape / order": "unravel_index",
        "n / k m": "tril_indices triu_indices",
        "n / ndim": "diag_indices",
        "dimensions / dtype": "indices",
        "*args": "ix_",
        "@x @y / ?bins range | @weights density": "histogram2d",
        "@keys": "lexsort",
        "@p @x": "polyval",
        "@x @y deg": "polyfit",
        "@x / N increasing": "vander",
        "@a @b / rcond": "linalg.lstsq",
        "@A / tol": "linalg.matrix_rank",
        "@x / p": "linalg.cond",
        "@a / ind": "linalg.tensorinv",
        "@a @b / axes": "linalg.tensorsolve",
        "@a @choices / | mode": "choose",
        "@condition @a / axis": "compress",
        "@condition @arr": "extract",
        "@ary / @to_end @to_begin": "ediff1d",
        "@a new_shape": "resize",
        "@filt / trim": "trim_zeros",
        "@a / tol": "real_if_close",
        "@p / discont axis | period": "unwrap",
        "@a / | bitorder": "packbits unpackbits",
        "@@multi_index dims / mode order": "ravel_multi_index",
        "@a @b": "array_equiv may_share_memory shares_memory polyadd polymul polysub",
        "@a @indices / axis dtype": "add.reduceat",
    },
}


def _parse(name: str, family: str, signature: str) -> Operation:
    def parameters(text: str) -> dict[str, str]:
        return {each: "%" if each == "dtype" else mark for mark, each in re.findall(r"([@*!#?%\[]*)(\w+)", text)}

    ordered = parameters(signature.partition("|")[0])
    return Operation(
        name,
        family,
        required=tuple(parameters(signature.partition("/")[0])),
        ordered=tuple(ordered),
        marks=parameters(signature),
        operands="".join(itertools.takewhile(("#", "@", "!").__contains__, ordered.values())),
    )


OPERATIONS = {
    prefix + name: _parse(prefix + name, family, signature)
    for prefix, table in {
        "": _TABLE,
        exact.PREFIX: exact.TABLE,
        **{f"{PREFIX}{module}.": table for module, table in TABLES.items()},
    }.items()
    for family, entries in table.items()
    for signature, names in entries.items()
    for name in names.split()
}


def resolve(xp: Any, name: str) -> Callable[..., Any]:
    """Return the function behind an allowlisted name, in NumPy or CuPy."""
    if name == "getitem":
        return _getitem
    if name.startswith("random."):
        path = "random.RandomState" + ("" if name == "random.state" else name.removeprefix("random"))
    else:
        path = _PATHS.get(name, name)
    function: Callable[..., Any] = functools.reduce(getattr, path.split("."), xp)
    return function


def owner_of(xp: Any, name: str) -> type | None:
    """Return the class that an allowlisted name is a method of, if it is one."""
    owner: type | None = xp.ndarray if _PATHS.get(name, "").startswith("ndarray.") else None
    return xp.random.RandomState if name.startswith("random.") and name != "random.state" else owner


_PATHS = {
    "setitem": "ndarray.__setitem__",
    "astype": "ndarray.astype",
    "flatten": "ndarray.flatten",
    "view": "ndarray.view",
    # Old memory may hold someone else's data.
    "empty": "zeros",
    "empty_like": "zeros_like",
}


def _getitem(array: Any, index: tuple[Any, ...]) -> Any:
    result = array[index]
    # For one element CuPy gives a 0-d view. NumPy does so only when the index has an ellipsis.
    return result if type(result) is type(array) else array[(*index, ...)]
