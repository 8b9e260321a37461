// The functions that the engine's shaders share.
//
// WGSL lets a compiler assume that there is no NaN or infinity, reorder float arithmetic, and give a sine that is right
// to three digits. So special values are told by their bits, and most of the mathematics is done here.

// Always 0, but read from the parameters, so that the compiler cannot know.
var<private> zero: u32;

const SIGN = 0x80000000u;
const INFINITE = 0x7f800000u;
const PI = 3.14159265358979;
const LN2 = 0.693147180559945;
const LOG2E = 1.44269504088896;

fn bits(x: f32) -> u32 { return bitcast<u32>(x); }
fn magnitude(x: f32) -> u32 { return bits(x) & ~SIGN; }

// The same number, which the compiler can no longer merge with its neighbours: (x + y) - y stays what was written.
fn keep(x: f32) -> f32 { return bitcast<f32>(bits(x) + zero); }

fn infinity() -> f32 { return bitcast<f32>(INFINITE + zero); }
fn nan() -> f32 { return bitcast<f32>(0x7fc00000u + zero); }
fn is_nan(x: f32) -> bool { return magnitude(x) > INFINITE; }
fn is_inf(x: f32) -> bool { return magnitude(x) == INFINITE; }
fn is_finite(x: f32) -> bool { return magnitude(x) < INFINITE; }
fn is_zero(x: f32) -> bool { return magnitude(x) == 0u; }
fn sign_bit(x: f32) -> bool { return bits(x) >= SIGN; }
fn ordered(x: f32, y: f32) -> bool { return max(magnitude(x), magnitude(y)) <= INFINITE; }
fn absolute(x: f32) -> f32 { return bitcast<f32>(magnitude(x)); }
fn negated(x: f32, when: bool) -> f32 { return bitcast<f32>(bits(x) ^ select(0u, SIGN, when)); }
fn copy_sign(x: f32, y: f32) -> f32 { return bitcast<f32>(magnitude(x) | (bits(y) & SIGN)); }
fn or_nan(x: f32, when: bool) -> f32 { return select(x, nan(), when); }
fn below_zero(x: f32) -> bool { return bits(x) > SIGN; }

fn sign_of(x: f32) -> f32 { return or_nan(select(copy_sign(1.0, x), 0.0, is_zero(x)), is_nan(x)); }
fn greatest(x: f32, y: f32) -> f32 { return or_nan(max(x, y), !ordered(x, y)); }
fn least(x: f32, y: f32) -> f32 { return or_nan(min(x, y), !ordered(x, y)); }
fn number_or(x: f32, y: f32) -> f32 { return select(x, y, is_nan(x)); }
fn root(x: f32) -> f32 { return or_nan(select(sqrt(x), x, !is_finite(x)), below_zero(x)); }

fn hypotenuse(x: f32, y: f32) -> f32 {
    let large = bitcast<f32>(max(magnitude(x), magnitude(y)));
    let ratio = bitcast<f32>(min(magnitude(x), magnitude(y))) / large;
    let found = select(large * sqrt(1.0 + ratio * ratio), large, is_zero(large) | !is_finite(large));
    return select(found, infinity(), is_inf(x) | is_inf(y));
}

// Powers and logarithms

// x times 2 to the n, in two steps so that n may pass the range of an exponent.
fn scaled(x: f32, n: i32) -> f32 {
    let whole = clamp(n, -250, 250);
    let part = whole >> 1u;
    return keep(x * bitcast<f32>((part + 127) << 23u)) * bitcast<f32>((whole - part + 127) << 23u);
}

// For |r| up to a half.
fn near_expm1(r: f32) -> f32 {
    let tail = 1.0 / 120.0 + r * (1.0 / 720.0 + r * (1.0 / 5040.0 + r * (1.0 / 40320.0)));
    return keep(r + r * r * (0.5 + r * (1.0 / 6.0 + r * (1.0 / 24.0 + r * tail))));
}

// e to the x, times 2 to the shift.
fn shifted_exp(x: f32, shift: i32) -> f32 {
    let bounded = clamp(x, -150.0, 150.0);
    let n = round(bounded * LOG2E);
    let r = keep(bounded - n * 0.693359375) + n * 2.12194440e-4;  // ln 2 in two parts, the first exact under n
    return or_nan(scaled(1.0 + near_expm1(r), i32(n) + shift), is_nan(x));
}

fn exp_2(x: f32) -> f32 {
    let bounded = clamp(x, -200.0, 200.0);
    let n = round(bounded);
    return or_nan(scaled(1.0 + near_expm1(keep(bounded - n) * LN2), i32(n)), is_nan(x));
}

fn exp_m1(x: f32) -> f32 { return select(shifted_exp(x, 0) - 1.0, near_expm1(x), magnitude(x) < bits(0.5)); }

// |x| as a whole number of 24 bits, and the exponent of its first bit.
struct Parts { digits: u32, exponent: i32 }

fn parts(x: f32) -> Parts {
    let field = magnitude(x) >> 23u;
    let digits = (bits(x) & 0x7fffffu) | select(0x800000u, 0u, field == 0u);
    let lead = 150u - (bits(f32(digits | 1u)) >> 23u);
    return Parts(digits << lead, i32(max(field, 1u)) - 127 - i32(lead));
}

// |x| is 2 to the first, times the second, which is within a factor of the root of 2 from 1.
fn near_one(x: f32) -> vec2f {
    let given = parts(x);
    let high = given.digits > 11863283u;
    return vec2f(f32(given.exponent + i32(high)), keep(f32(given.digits) * select(0x1p-23, 0x1p-24, high)));
}

// The logarithm of m is twice the sum of s and this, where s is (m - 1) / (m + 1).
fn log_series(s: f32) -> f32 {
    let q = s * s;
    return s * q * (1.0 / 3.0 + q * (1.0 / 5.0 + q * (1.0 / 7.0 + q * (1.0 / 9.0 + q * (1.0 / 11.0)))));
}

fn logarithm(x: f32, of_two: f32, of_e: f32) -> f32 {
    let split = near_one(x);
    let s = keep(split.y - 1.0) / keep(split.y + 1.0);
    let found = select(split.x * of_two + keep(s + log_series(s)) * (2.0 * of_e), x, !is_finite(x));
    return or_nan(select(found, -infinity(), is_zero(x)), below_zero(x));
}

fn ln(x: f32) -> f32 { return logarithm(x, LN2, 1.0); }

fn log_1p(x: f32) -> f32 {
    let sum = keep(1.0 + x);
    let corrected = select(ln(sum) * keep(x / keep(sum - 1.0)), ln(sum), magnitude(x) > bits(1e7));
    return select(corrected, x, bits(sum) == bits(1.0));
}

fn log_add_exp(x: f32, y: f32) -> f32 {
    let found = greatest(x, y) + log_1p(shifted_exp(-absolute(x - y), 0));
    return select(found, x + LN2, bits(x) == bits(y));
}

// Its first 12 bits. The product of two such is exact.
fn leading(x: f32) -> f32 { return bitcast<f32>(bits(x) & 0xfffff000u); }

// log2 |x| as 12 bits and the rest, since a power multiplies its error.
fn wide_log2(x: f32) -> vec2f {
    let split = near_one(x);
    let over = keep(split.y - 1.0);
    let under = keep(split.y + 1.0);
    let s = leading(over / under);
    let missed = keep(keep(over - s * leading(under)) - s * keep(split.y - keep(leading(under) - 1.0))) / under;
    let exact = keep(s * 2.884765625);  // 2 / ln 2, in two parts
    let rest = keep(s * 6.244567779e-4 + (missed + log_series(over / under)) * (2.0 * LOG2E));
    let first = leading(split.x + exact + rest);
    return vec2f(first, keep(keep(keep(split.x - first) + exact) + rest));
}

fn power(x: f32, y: f32) -> f32 {
    let whole = is_finite(y) & (floor(y) == y);
    let odd = whole & (floor(y * 0.5) * 2.0 != y);
    let base = absolute(x);
    let split = wide_log2(x);
    let bounded = clamp(y, -1e30, 1e30);
    let exact = keep(leading(bounded) * split.x);
    let rest = keep(keep(bounded - leading(bounded)) * split.x + bounded * split.y);
    let n = round(clamp(exact + rest, -300.0, 300.0));
    var found = scaled(1.0 + near_expm1(clamp(keep(exact - n) + rest, -0.75, 0.75) * LN2), i32(n));
    // Small whole powers by multiplying, which is exact wherever it can be.
    let count = u32(clamp(y, 0.0, 15.0));
    let second = keep(base * base);
    let fourth = keep(second * second);
    let low = select(1.0, base, (count & 1u) != 0u) * select(1.0, second, (count & 2u) != 0u);
    let high = select(1.0, fourth, (count & 4u) != 0u) * select(1.0, fourth * fourth, (count & 8u) != 0u);
    found = select(found, low * high, bits(f32(count)) == bits(y));
    found = select(found, select(infinity(), 0.0, is_zero(x) != sign_bit(y)), is_zero(x) | is_inf(x));
    found = negated(found, odd & sign_bit(x));
    found = or_nan(found, !ordered(x, y) | (below_zero(x) & is_finite(x) & is_finite(y) & !whole));
    return select(found, 1.0, is_zero(y) | (bits(x) == bits(1.0)));
}

// Hyperbolic functions

fn sin_h(x: f32) -> f32 {
    let grown = exp_m1(absolute(x));
    let near = 0.5 * (grown + grown / keep(grown + 1.0));
    return copy_sign(select(shifted_exp(absolute(x), -1), near, magnitude(x) < bits(20.0)), x);
}

fn cos_h(x: f32) -> f32 { return shifted_exp(x, -1) + shifted_exp(-x, -1); }

fn tan_h(x: f32) -> f32 {
    let grown = exp_m1(2.0 * min(absolute(x), 10.0));
    return or_nan(copy_sign(select(1.0, grown / (grown + 2.0), magnitude(x) < bits(10.0)), x), is_nan(x));
}

fn arc_sinh(x: f32) -> f32 {
    let a = absolute(x);
    let near = log_1p(a + a * a / (1.0 + sqrt(1.0 + a * a)));
    return copy_sign(select(ln(a) + LN2, near, bits(a) < bits(1e4)), x);
}

fn arc_cosh(x: f32) -> f32 {
    let over = keep(x - 1.0);
    let near = log_1p(over + sqrt(over * (over + 2.0)));
    return or_nan(select(ln(x) + LN2, near, bits(x) < bits(1e4)), bitcast<i32>(x) < bitcast<i32>(1.0f));
}

fn arc_tanh(x: f32) -> f32 {
    let a = absolute(x);
    return or_nan(copy_sign(0.5 * log_1p(2.0 * a / keep(1.0 - a)), x), bits(a) > bits(1.0));
}

// Trigonometry

// The upper half of a 64-bit product.
fn upper(x: u32, y: u32) -> u32 {
    let first = (x >> 16u) * (y & 0xffffu) + (((x & 0xffffu) * (y & 0xffffu)) >> 16u);
    let second = (x & 0xffffu) * (y >> 16u) + (first & 0xffffu);
    return (x >> 16u) * (y >> 16u) + (first >> 16u) + (second >> 16u);
}

// Both the sine and the cosine. The angle is multiplied by 1/2π in integers, so that a large one loses nothing.
fn sine_cosine(x: f32) -> vec2f {
    let start = clamp(magnitude(x) >> 23u, 126u, 254u) - 118u;  // the first bit of 1/2π that leaves a fraction
    var words = vec4u(0u, 0x28be60dbu, 0x9391054au, 0x7f09d5f4u);
    words = select(words, vec4u(words.yzw, 0x7d4d3770u), start >= 32u);
    words = select(words, vec4u(words.yzw, 0x36d8a566u), start >= 64u);
    words = select(words, vec4u(words.yzw, 0x4f10e410u), start >= 96u);
    words = select(words, vec4u(words.yzw, 0x7f9458eau), start >= 128u);
    let window = (words.xyz << vec3u(start & 31u)) | ((words.yzw >> vec3u(1u)) >> vec3u(31u - (start & 31u)));
    let digits = (bits(x) & 0x7fffffu) | 0x800000u;
    let middle = digits * window.y;
    let low = middle + upper(digits, window.z);
    let high = digits * window.x + upper(digits, window.y) + u32(low < middle);
    let small = magnitude(x) < bits(0.78);
    let quadrant = select((high + 0x20000000u) >> 30u, 0u, small);
    let beyond = high - (quadrant << 30u);
    let flip = select(0u, 0xffffffffu, beyond >= SIGN);
    let turns = f32(beyond ^ flip) * 0x1p-32 + f32(low ^ flip) * 0x1p-64;
    let r = select(negated(keep(turns) * (2.0 * PI), flip != 0u), absolute(x), small);
    let q = r * r;
    let sine = r + r * q * (-1.0 / 6.0 + q * (1.0 / 120.0 + q * (-1.0 / 5040.0 + q * (1.0 / 362880.0))));
    let cosine = 1.0 + q * (-0.5 + q * (1.0 / 24.0 + q * (-1.0 / 720.0 + q * (1.0 / 40320.0 - q * (1.0 / 3628800.0)))));
    let both = select(vec2f(sine, cosine), vec2f(cosine, -sine), (quadrant & 1u) != 0u);
    let found = vec2f(negated(both.x, (quadrant >= 2u) != sign_bit(x)), negated(both.y, quadrant >= 2u));
    return select(vec2f(nan()), found, is_finite(x));
}

fn tangent(x: f32) -> f32 {
    let both = sine_cosine(x);
    return both.x / both.y;
}

fn angle(y: f32, x: f32) -> f32 {
    let large = bitcast<f32>(max(magnitude(x), magnitude(y)));
    let small = bitcast<f32>(min(magnitude(x), magnitude(y)));
    let ratio = select(select(small / large, 1.0, is_inf(small)), 0.0, is_zero(small));
    let far = ratio > 0.41421356;
    let t = select(ratio, (ratio - 1.0) / (ratio + 1.0), far);
    let q = t * t;
    let tail = 1.0 / 9.0 + q * (-1.0 / 11.0 + q * (1.0 / 13.0 + q * (-1.0 / 15.0 + q * (1.0 / 17.0))));
    var found = keep(t + t * q * (-1.0 / 3.0 + q * (1.0 / 5.0 + q * (-1.0 / 7.0 + q * tail))));
    found = select(found, found + PI / 4.0, far);
    found = select(found, PI / 2.0 - found, magnitude(y) > magnitude(x));
    found = select(found, PI - found, sign_bit(x));
    return or_nan(copy_sign(found, y), !ordered(x, y));
}

fn other_side(x: f32) -> f32 { return root(keep(1.0 - x) * keep(1.0 + x)); }

// Division, as Python rounds it

// Exact, by long division. It loops at most 35 times.
fn float_fmod(x: f32, y: f32) -> f32 {
    let over = parts(x);
    let under = parts(y);
    let divisor = max(under.digits, 1u);
    var left = over.digits % divisor;
    for (var gap = over.exponent - under.exponent; gap > 0; gap -= 8) {
        left = (left << u32(min(gap, 8))) % divisor;
    }
    let found = select(copy_sign(scaled(f32(left), under.exponent - 23), x), x, magnitude(x) < magnitude(y));
    return or_nan(found, !is_finite(x) | is_nan(y) | is_zero(y));
}

fn wraps(left: f32, y: f32) -> bool { return !is_zero(left) & (sign_bit(left) != sign_bit(y)); }

fn float_remainder(x: f32, y: f32) -> f32 {
    let left = float_fmod(x, y);
    return select(copy_sign(left, y), left + y, wraps(left, y));
}

fn float_quotient(x: f32, y: f32) -> f32 {
    let left = float_fmod(x, y);
    let found = round(keep(keep(x - left) / y) - f32(wraps(left, y)));
    return select(select(found, negated(0.0, sign_bit(x) != sign_bit(y)), is_zero(found)), x / y, is_zero(y));
}

// Drivers disagree on % of negative numbers, so it is not used.
fn int_fmod(x: i32, y: i32) -> i32 { return select(x - (x / y) * y, 0, (y == 0) | (y == -1)); }
fn int_wraps(x: i32, y: i32) -> bool { return (int_fmod(x, y) != 0) & ((x ^ y) < 0); }
fn int_remainder(x: i32, y: i32) -> i32 { return int_fmod(x, y) + select(0, y, int_wraps(x, y)); }
fn int_quotient(x: i32, y: i32) -> i32 { return select(x / y - i32(int_wraps(x, y)), 0, y == 0); }

// It loops at most 32 times.
fn int_power(x: i32, y: i32) -> i32 {
    var found = 1;
    var square = x;
    for (var left = u32(y); left != 0u; left >>= 1u) {
        found *= select(1, square, (left & 1u) != 0u);
        square *= square;
    }
    return select(found, 0, (y < 0) & (abs(x) != 1));
}

// Random numbers: Threefry-2x32 with 20 rounds (Salmon, Moraes, Dror and Shaw, 2011)

fn mixed(x: vec2u, turn: u32) -> vec2u {
    let sum = x.x + x.y;
    return vec2u(sum, ((x.y << turn) | (x.y >> (32u - turn))) ^ sum);
}

fn odd_rounds(x: vec2u) -> vec2u { return mixed(mixed(mixed(mixed(x, 13u), 15u), 26u), 6u); }
fn even_rounds(x: vec2u) -> vec2u { return mixed(mixed(mixed(mixed(x, 17u), 29u), 16u), 24u); }

fn threefry(first: i32, second: i32, counter: i32) -> vec2u {
    let key = vec3u(u32(first), u32(second), u32(first ^ second) ^ 0x1bd11bdau);
    var x = vec2u(u32(counter), 0u) + key.xy;
    x = odd_rounds(x) + key.yz + vec2u(0u, 1u);
    x = even_rounds(x) + key.zx + vec2u(0u, 2u);
    x = odd_rounds(x) + key.xy + vec2u(0u, 3u);
    x = even_rounds(x) + key.yz + vec2u(0u, 4u);
    return odd_rounds(x) + key.zx + vec2u(0u, 5u);
}

fn unit(drawn: u32) -> f32 { return f32(drawn >> 8u) * 0x1p-24; }
fn exponential(drawn: u32) -> f32 { return absolute(ln((f32(drawn) + 0.5) * 0x1p-32)); }
fn gaussian(drawn: vec2u) -> f32 { return sqrt(2.0 * exponential(drawn.x)) * sine_cosine(2.0 * PI * unit(drawn.y)).y; }

// From 0 to `span` less one, where a span of 0 is all 32 bits.
fn under_span(drawn: vec2u, span: i32) -> i32 {
    let middle = drawn.x * u32(span);
    let carry = u32(middle + upper(drawn.y, u32(span)) < middle);
    return i32(select(upper(drawn.x, u32(span)) + carry, drawn.x, span == 0));
}
