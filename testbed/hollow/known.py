"""What the sweep is known to find, and why it stays. testbed/README.md has the counts."""

import fnmatch

# A reason, the outcome, and patterns for the cases' names.
_KNOWN = [
    ("a result has no gaps between its elements", "gaps", "*"),
    (
        "out= may overlap an input, if it has to be resized",
        "accepted",
        "cat errors*, gather errors*, index_select errors*, kthvalue errors*, masked_select errors*, take errors*",
    ),
    ("efficient attention's random state is on the device", "result", "torch.ops.aten._efficient_attention_forward *"),
    (
        "a half-precision FFT lays out an empty out= otherwise",
        "strides",
        "fft.fft float16 run2*, fft.fft bfloat16 run2*",
    ),
    ("a half-precision FFT lays out an empty out= otherwise", "result", "fft.ihfft[2n] *float16 run2*"),
    (
        "a gradient's dimensions lie in another order",
        "strides",
        "tensordot * gradients*, linalg.solve_triangular complex64 gradients*",
    ),
    ("it works under autocast, where CUDA's own kernel fails", "accepted", "matrix_exp autocast*"),
]


def reason_for(name: str, outcome: str) -> str | None:
    for reason, known, patterns in _KNOWN:
        if outcome == known and any(fnmatch.fnmatch(name, pattern.strip()) for pattern in patterns.split(",")):
            return reason
    return None
