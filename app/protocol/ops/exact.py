"""What the exact operations return, bit for bit. Every engine holds to this, by whatever algorithm.

All operands and results are float32, subnormals included. Rounding is to the nearest, ties to even, and overflows to an
infinity. Every NaN that is returned has the bits 0x7FC00000.

- add, subtract, multiply, divide and sqrt are IEEE 754's. They broadcast.
- maximum, and max along the last axis, put -0 below +0, and give NaN if there is one.
- sum along the last axis, and matmul, round the true total once. Nothing overflows or underflows on the way. A total
  of exactly zero is +0, and one that only rounds to zero keeps its sign. A term that is NaN, as infinity times zero is,
  or infinite terms of both signs, give NaN; any other infinite term gives itself. matmul's operands have at least two
  dimensions, and those before the last two broadcast.
- exp and tanh follow these recipes, in which each constant and each operation is rounded to float32:

    reduced(x):  k = (x * LOG2_E + ROUNDER) - ROUNDER
                 r = (x - k * LN2_HIGH) - k * LN2_LOW
                 q = SERIES[0];  q = r * q + c, for each other c of SERIES
                 m = r + (r * r) * q
    exp(x):      x is 0 if |x| < EXP_TINY, and is clipped to EXP_RANGE;  k, m = reduced(x)
                 (m + 1) times 2**k, rounded once
    tanh(x):     x itself if |x| < TANH_TINY;  k, m = reduced(min(|x|, TANH_LARGEST) * 2)
                 g = 2**k * m + (2**k - 1);  g / (g + 2), with the sign of x
"""

import math

PREFIX = "exact."

TABLE = {
    "exact": {
        "@x1 @x2": "add subtract multiply divide maximum matmul",
        "@x": "sqrt exp tanh sum max",
    }
}

LOG2_E = 1.4426950408889634
ROUNDER = 1.5 * 2**23  # adding it leaves no fraction
LN2_HIGH = 355 / 512  # so short that its product with k is exact
LN2_LOW = 0.6931471805599453 - LN2_HIGH
SERIES = [1 / math.factorial(power) for power in range(7, 1, -1)]
EXP_TINY, EXP_RANGE = 2.0**-26, (-104.0, 89.0)
TANH_TINY, TANH_LARGEST = 2.0**-12, 10.0
