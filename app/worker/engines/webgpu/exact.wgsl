// IEEE 754 float32 arithmetic on the words that hold the floats. WGSL may fuse, reorder and flush its own floats, so
// there are only integers here. The recipes' constants come from protocol/ops/exact.py, by way of exact_shaders.py.

const NAN = 0x7fc00000u;
const ONE = 0x3f800000u;
const TWO = 0x40000000u;
const BIAS = 150;  // a finite float is significand(x) * 2**(scale(x) - BIAS)

fn size(x: u32) -> u32 { return x & ~SIGN; }
fn scale(x: u32) -> i32 { return max(i32(size(x) >> 23u), 1); }
fn significand(x: u32) -> u32 { return (x & 0x7fffffu) | select(0u, 0x800000u, size(x) >= 0x800000u); }

// digits * 2**exponent
struct Scaled { digits: u32, exponent: i32 }

// With exactly 24 digits, even for a subnormal.
fn normalized(x: u32) -> Scaled {
    let shift = countLeadingZeros(significand(x)) - 8u;
    return Scaled(significand(x) << shift, scale(x) - BIAS - i32(shift));
}

// Shifts right, and sets the lowest bit if anything was lost, so that an inexact number cannot pass for a tie.
fn sticky_shift(digits: u32, places: i32) -> u32 {
    let shift = u32(min(places, 31));
    let kept = digits >> shift;
    return kept | u32((kept << shift) != digits);
}

// The float nearest to digits * 2**exponent. If their lowest bit is sticky, there are at least 26 digits.
fn nearest(sign: u32, digits: u32, exponent: i32) -> u32 {
    let spare = countLeadingZeros(digits | 1u);
    let field = exponent - i32(spare) + 8 + BIAS;
    let guarded = sticky_shift(digits << spare, 6 + max(1 - field, 0));
    let rounded = (guarded + 1u + ((guarded >> 2u) & 1u)) >> 2u;
    // The leading digit adds one to the exponent's field, and so does a carry out of the rounding.
    let found = min((u32(clamp(field, 1, 255) - 1) << 23u) + rounded, INFINITE);
    return sign | select(found, 0u, digits == 0u);
}

// The low and the high 24 bits of the product of two significands.
fn long_product(x: u32, y: u32) -> vec2u {
    let middle = (x >> 12u) * (y & 0xfffu) + (x & 0xfffu) * (y >> 12u) + (((x & 0xfffu) * (y & 0xfffu)) >> 12u);
    return vec2u((x * y) & 0xffffffu, (x >> 12u) * (y >> 12u) + (middle >> 12u));
}

fn exact_add(x: u32, y: u32) -> u32 {
    let large = select(x, y, size(y) > size(x));
    let small = x ^ y ^ large;
    let opposed = (x ^ y) >= SIGN;
    let first = significand(large) << 6u;
    let second = sticky_shift(significand(small) << 6u, scale(large) - scale(small));
    let digits = select(first + second, first - second, opposed);
    let found = nearest(select(large, x & y, digits == 0u) & SIGN, digits, scale(large) - BIAS - 6);
    let invalid = (size(large) > INFINITE) | (opposed & (size(small) == INFINITE));
    return select(select(found, large, size(large) == INFINITE), NAN, invalid);
}

fn exact_subtract(x: u32, y: u32) -> u32 { return exact_add(x, y ^ SIGN); }

fn invalid_product(x: u32, y: u32) -> bool {
    let large = max(size(x), size(y));
    return (large > INFINITE) | ((large == INFINITE) & (min(size(x), size(y)) == 0u));
}

fn exact_multiply(x: u32, y: u32) -> u32 {
    let sign = (x ^ y) & SIGN;
    let a = normalized(x);
    let b = normalized(y);
    let halves = long_product(a.digits, b.digits);
    let found = nearest(sign, (halves.y << 6u) | sticky_shift(halves.x, 18), a.exponent + b.exponent + 18);
    return select(select(found, sign | INFINITE, max(size(x), size(y)) == INFINITE), NAN, invalid_product(x, y));
}

fn exact_divide(x: u32, y: u32) -> u32 {
    let sign = (x ^ y) & SIGN;
    let a = normalized(x);
    let b = normalized(y);
    let divisor = max(b.digits, 1u);
    var quotient = 0u;
    var rest = a.digits;
    for (var turn = 0; turn < 4; turn++) {  // long division, seven bits at a time
        let digit = (rest << 7u) / divisor;
        rest = (rest << 7u) - digit * divisor;
        quotient = (quotient << 7u) + digit;
    }
    var found = nearest(sign, quotient | u32(rest != 0u), a.exponent - b.exponent - 28);
    found = select(found, sign, size(y) == INFINITE);
    found = select(found, sign | INFINITE, (size(x) == INFINITE) | (size(y) == 0u));
    let alike = (size(x) == size(y)) & ((size(x) == 0u) | (size(x) == INFINITE));
    return select(found, NAN, alike | (max(size(x), size(y)) > INFINITE));
}

fn exact_sqrt(x: u32) -> u32 {
    let a = normalized(x);
    var unread = a.digits << (6u + u32(a.exponent & 1));
    var found = 0u;
    var rest = 0u;
    for (var turn = 0; turn < 27; turn++) {  // a bit of the root for two of the square: its own 26, and 28 zeros
        rest = (rest << 2u) | (unread >> 30u);
        unread <<= 2u;
        let trial = (found << 2u) | 1u;
        found = (found << 1u) | u32(rest >= trial);
        rest -= select(0u, trial, rest >= trial);
    }
    let positive = nearest(0u, (found << 1u) | u32(rest != 0u), (a.exponent >> 1u) - 15);
    return select(select(positive, NAN, x > INFINITE), x, (size(x) == 0u) | (x == INFINITE));
}

// e**x is near 2**k * (1 + m).
struct Reduced { k: i32, m: u32 }

fn exact_reduced(x: u32) -> Reduced {
    let shifted = exact_add(exact_multiply(x, RECIPE_LOG2_E), RECIPE_ROUNDER);
    let k = exact_subtract(shifted, RECIPE_ROUNDER);
    let r = exact_subtract(exact_subtract(x, exact_multiply(k, RECIPE_LN2_HIGH)), exact_multiply(k, RECIPE_LN2_LOW));
    var series = RECIPE_SERIES;
    var q = series[0];
    for (var at = 1; at < RECIPE_TERMS; at++) { q = exact_add(exact_multiply(r, q), series[at]); }
    // Floats near the rounder are one apart, so their words count.
    return Reduced(i32(shifted) - i32(RECIPE_ROUNDER), exact_add(r, exact_multiply(exact_multiply(r, r), q)));
}

fn exact_exp(x: u32) -> u32 {
    let clipped = min(x, select(RECIPE_EXP_HIGHEST, RECIPE_EXP_LOWEST, x >= SIGN));
    let reduced = exact_reduced(select(clipped, 0u, size(x) < RECIPE_EXP_TINY));
    let near_one = exact_add(reduced.m, ONE);
    return select(nearest(0u, significand(near_one), scale(near_one) - BIAS + reduced.k), NAN, size(x) > INFINITE);
}

fn exact_tanh(x: u32) -> u32 {
    let reduced = exact_reduced(exact_multiply(min(size(x), RECIPE_TANH_LARGEST), TWO));
    let power = ONE + (u32(reduced.k) << 23u);
    let grown = exact_add(exact_multiply(power, reduced.m), exact_subtract(power, ONE));
    let found = exact_divide(grown, exact_add(grown, TWO)) | (x & SIGN);
    return select(select(found, x, size(x) < RECIPE_TANH_TINY), NAN, size(x) > INFINITE);
}
