"""The compiler options that a borrower may give. None names a file."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from .....errors import Unsupported

_FOR_PTXAS = r"(?:-O[0-3]|-v|--verbose|--?dlcm=c[ag])"
_PASSED = re.compile(
    rf"""--?(?:std=c\+\+(?:03|11|14|17|20)|use_fast_math|(?:ftz|prec-div|prec-sqrt|fmad)=(?:true|false)|maxrregcount=\d+
        |extra-device-vectorization|restrict|device-int128|dopt=on|diag-(?:suppress|warn|error)=\d+(?:,\d+)*)
    |-w|--disable-warnings
    |(?:-Xptxas|--ptxas-options)[= ]{_FOR_PTXAS}
    |-D(?:NDEBUG|__CUDA_NO_(?:HALF|BFLOAT16)[A-Z0-9_]*)(?:=1)?""",
    re.ASCII | re.VERBOSE,
)
# No debugger can attach to a worker. CuPy gives the last two by itself, and its own architecture overrides any other.
_IGNORED = re.compile(
    r"""-G|--device-debug|-lineinfo|--generate-line-info
    |-default-device|--device-as-default-execution-space|(?:-arch|--gpu-architecture)=(?:sm|compute)_\d+[af]?""",
    re.ASCII | re.VERBOSE,
)
_AWAITS_A_VALUE = re.compile(
    r"""-[DU]|--?(?:(?:un)?define-macro|ftz|prec-div|prec-sqrt|fmad|maxrregcount|dopt|diag-(?:suppress|warn|error)
        |Xptxas|ptxas-options|arch|gpu-architecture)""",
    re.VERBOSE,
)
_DEFINE = re.compile(r"(?:-D ?|--define-macro[= ])(\w+(?:\([\w ,.]*\))?)(?:=([ -~]*))?", re.ASCII)
_UNDEFINE = re.compile(r"(?:-U ?|--undefine-macro[= ])(\w+)", re.ASCII)


class Options(NamedTuple):
    passed: tuple[str, ...]
    macros: str  # as code, to go after the headers: on the command line they could steer those

    @property
    def modules(self) -> bool:
        return any(option.endswith("c++20") for option in self.passed)


def _with_their_values(options: Iterable[str]) -> Iterator[str]:
    """Join each option to a value that follows it, as NVRTC does in ("-Xptxas", "-O3")."""
    given = filter(None, map(str.strip, options))
    for option in given:
        if _AWAITS_A_VALUE.fullmatch(option):
            option += ("" if option in ("-D", "-U") else "=") + next(given, "")
        yield option


def sort_options(options: Iterable[str]) -> Options:
    passed, macros = [], []
    for option in _with_their_values(options):
        if _PASSED.fullmatch(option):
            passed.append(option)
        elif found := _DEFINE.fullmatch(option):
            macros.append(f"#define {found[1]} {1 if found[2] is None else found[2]}")
        elif found := _UNDEFINE.fullmatch(option):
            macros.append(f"#undef {found[1]}")
        elif not _IGNORED.fullmatch(option):
            raise Unsupported(
                f"A lender does not take the compiler option {option[:80]!r}. It takes -D, -U, --std, "
                "--use_fast_math and others that only tune the code. Remove this one."
            )
    return Options(tuple(passed), "\n".join(macros))
