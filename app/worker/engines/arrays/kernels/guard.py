"""Keeps a borrower's code from making the compiler open a file, with or without a sandbox.

NVRTC opens a file for an include, for `__has_include`, and in C++20 for `import`. So:

1. The listed headers that the code asks for are included ahead of it, where none of its macros can steer them. Every
   other directive that is not plainly harmless becomes an `#error`, which costs nothing in a branch that is skipped.
2. What is left must pass `_check`, which takes nothing for a comment or a string. So it holds even where the compiler
   reads those otherwise than step 1 did, or where one piece of code opens a comment and another closes it.
3. `__has_include` cannot be undefined, and macros can paste it together. The first pieces must then be words of the
   code, which `check_words` refuses, or come from one of the headers' macros, which are undefined here.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple

from .....errors import Unsupported

HEADERS = frozenset(
    """
    cuComplex.h cuda_bf16.h cuda_fp16.h cuda_fp8.h cuda_pipeline.h cuda_runtime.h cuda_runtime_api.h curand_kernel.h
    device_launch_parameters.h math_constants.h mma.h vector_functions.h vector_types.h
    cooperative_groups.h cooperative_groups/memcpy_async.h cooperative_groups/reduce.h cooperative_groups/scan.h
    cupy/atomics.cuh cupy/carray.cuh cupy/complex.cuh cupy/cuComplex_bridge.h cupy/float16.cuh cupy/math_constants.h
    builtin_types.h device_atomic_functions.h device_functions.h device_types.h driver_types.h math_functions.h
    cuda_awbarrier.h cuda_pipeline_primitives.h sm_60_atomic_functions.h
    cupy/bfloat16.cuh cupy/complex/complex.h cupy/cuda_workaround.h thrust/pair.h thrust/tuple.h
    cuda/atomic cuda/barrier cuda/functional cuda/pipeline
    """.split()
    + [f"cuda/std/{name}" for name in "array atomic bit cassert cfloat climits cmath complex cstddef cstdint".split()]
    + [f"cuda/std/{name}" for name in "cstdlib cstring functional limits numbers numeric span".split()]
    + [f"cuda/std/{name}" for name in "tuple type_traits utility".split()]
    + [f"cub/block/block_{name}.cuh" for name in "discontinuity exchange histogram load radix_sort".split()]
    + [f"cub/block/block_{name}.cuh" for name in "reduce scan store".split()]
    + [f"cub/warp/warp_{name}.cuh" for name in "load reduce scan store".split()]
)

# Those whose text holds `__has_include`, or underscores to start it with. A test finds them in the headers.
PROBING_MACROS = """
_CCCL_HAS_INCLUDE MDSPAN_IMPL_HAS_INCLUDE _CCCL_ARCH _CCCL_CHECK_BUILTIN _CCCL_OS _M0 _M2 _NV_TEST_PAREN2
_LIBCUDACXX_ABI_NAMESPACE _LIBCUDACXX_PIPELINE_INLINE_NAMESPACE CUB_DETAIL_MAGIC_NS_BEGIN THRUST_DETAIL_ABI_NS_BEGIN
CCCL_HOST_ARCH CCCL_OS _CCCL_BEGIN_NAMESPACE_ARCH_DEPENDENT _CCCL_HOST_ARCH __loc_sc__
""".split()

_PROBES = ("__has_include_next", "__has_include__", "__has_embed")
OPENINGS = frozenset(probe[:end] for probe in _PROBES for end in range(len("__h"), len(probe) + 1))

_PRAGMAS = (
    r"unroll|nounroll|once|pack|message|nv_abi|nv_exec_check_disable|(?:nv_)?diag\w+"
    # For other compilers. NVRTC passes over them.
    r"|omp|acc|ivdep|simd|vector|novector|loop|warning|region|endregion|STDC"
    r"|(?:GCC|clang)[ \t]+(?:diagnostic|unroll|ivdep|loop)"
)
_HARMLESS = rf"[ \t]*(?:define|undef|if|ifdef|ifndef|elif|else|endif|error|warning|pragma[ \t]+(?:{_PRAGMAS}))\b"

_SPLICED = re.compile(r"^(?:.*\\\n)+.*", re.MULTILINE)
_LEXEME = re.compile(
    r"""(?P<comment>//[^\n]*|/\*.*?\*/)|/\*.*
    |(?:u8|[uUL])?R"(?P<fence>[^\s()\\]{0,16})\(.*?(?:\)(?P=fence)"|\Z)
    |"(?:\\.|[^"\\\n])*"?|'(?:\\.|[^'\\\n])*'?|\d(?:'?\w|\.)*|\w+""",
    re.DOTALL | re.VERBOSE,
)
_BREAK = "\0"  # stands for a line's end inside a comment
_OTHER_DIRECTIVE = re.compile(rf"^[ \t]*#(?!{_HARMLESS})[ \t]*(.*)", re.MULTILINE)
_INCLUDE = re.compile(r'include[ \t]*(?:<([^>]*)>|"([^"]*)")[ \t]*')

_FORBIDDEN = {
    "a control character": re.compile(r"[\x00-\x08\x0b-\x1f\x7f]"),
    "a backslash that joins no line": re.compile(r"\\[ \t]*$", re.MULTILINE),
    "a trigraph": re.compile(r"\?\?[=/]"),
    "an escape for a plain letter": re.compile(r"\\(?:[uN]\{|(?:u|U0000)00[4-7])"),
    "a directive in disguise": re.compile(rf"(?:^|\*/)[^!-~\n]*(?:#|%:)(?!{_HARMLESS})", re.MULTILINE),
}
_WORD = re.compile(r"\w+", re.ASCII)
_ESCAPE = re.compile(r"\\(?:u[0-9A-Fa-f]{0,4}|U[0-9A-Fa-f]{0,8})")


class Guarded(NamedTuple):
    text: str  # with every line where the borrower had it
    headers: list[str]


def guard(field: str, text: str) -> Guarded:
    headers: list[str] = []

    def replace(directive: re.Match[str]) -> str:
        include = _INCLUDE.fullmatch(directive[1])
        if include and (header := include[1] or include[2]) in HEADERS:
            headers.append(header)
            return ""
        if directive[1].startswith("include"):
            return "#error A lender includes only CUDA's and CuPy's common headers. Paste this one into the code."
        return "#error A lender does not take this directive. Remove it." if directive[1].strip() else ""

    text = _OTHER_DIRECTIVE.sub(replace, _without_comments(text)).rstrip()
    if text.rpartition("\n")[2].lstrip().startswith("#"):
        text += "\n"  # or the directive would swallow the `;` or `)` that CuPy writes next
    _check(field, text)
    return Guarded(text, headers)


def _without_comments(text: str) -> str:
    """Remove comments and join continued lines. Empty lines take their place, so the rest keep their numbers."""
    text = re.sub(r"[\f\v\0]", " ", re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff")))
    text = _SPLICED.sub(lambda lines: lines[0].replace("\\\n", "") + "\n" * lines[0].count("\n"), text)
    text = _LEXEME.sub(lambda found: " " + _BREAK * found[0].count("\n") if found["comment"] else found[0], text)
    return "\n".join(map(_with_breaks, text.split("\n")))


def _with_breaks(line: str) -> str:
    code = line.lstrip(f" \t{_BREAK}")
    if code.startswith("#"):  # a comment does not end a directive
        line = line.removesuffix(code) + code.replace(_BREAK, "") + _BREAK * code.count(_BREAK)
    return line.replace(_BREAK, "\n")


def _check(field: str, text: str) -> None:
    for what, pattern in _FORBIDDEN.items():
        if found := pattern.search(text):
            line = text.count("\n", 0, found.end()) + 1
            raise Unsupported(f"Line {line} of its {field} has {what}, which a lender does not compile. Remove it.")


def check_words(texts: Iterable[str], modules: bool) -> None:
    """Refuse words that could look for files, in all of a kernel's texts and names. `modules` means C++20."""
    words = {word for text in texts for word in _WORD.findall(_ESCAPE.sub(" ", text))}
    # After a malformed number or escape, the compiler may start a name where we see none.
    words |= {probe for word in words for probe in ("__has_include", "__has_embed") if probe in word}
    if found := words & OPENINGS:
        raise Unsupported(f"Its code has `{min(found)}`, with which it could look for the lender's files. Remove it.")
    if (bars := words & {"_", "__"}) and (found := words & {word[at:] for word in OPENINGS for at in (1, 2)}):
        raise Unsupported(
            f"Its code has both `{min(bars)}` and `{min(found)}`, from which a macro could make `__has_include` "
            "and look for the lender's files. Rename one of them."
        )
    if modules and (found := words & {"import", "module"}):
        raise Unsupported(f"In C++20, `{min(found)}` would look for the lender's files. Remove or rename it.")


def prologue(headers: Iterable[str]) -> str:
    """Return what must come before any text of the borrower's."""
    includes = [f"#include <{header}>\n" for header in dict.fromkeys(headers)]
    return "".join([*includes, *(f"#undef {macro}\n" for macro in PROBING_MACROS)])
