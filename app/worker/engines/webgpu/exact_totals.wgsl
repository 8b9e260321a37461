// Adds products of floats with no error, in fixed point, and rounds the total once. It rests on exact.wgsl.

// The wide accumulator, of which each thread has one
//
// It counts in 2**-298, the least product, and has room for 2**31 of the greatest. A limb stands for 16 bits and has 32,
// so carries can wait for 2**15 terms.

var<private> limbs: array<i32, LIMBS>;
var<private> lowest: i32 = LIMBS - 1;  // of the limbs in use
var<private> highest: i32 = 0;
var<private> infinities: u32;  // the signs of those among the terms. A NaN counts as both

const POSITIVE = 1u;
const NEGATIVE = 2u;

fn add_product(x: u32, y: u32) {
    let negative = (x ^ y) >= SIGN;
    infinities |= select(0u, select(POSITIVE, NEGATIVE, negative), max(size(x), size(y)) == INFINITE);
    infinities |= select(0u, POSITIVE | NEGATIVE, invalid_product(x, y));

    let halves = long_product(significand(x), significand(y));
    let place = scale(x) + scale(y) - 2;
    let shift = u32(place & 15);
    let bottom = halves.x | (halves.y << 24u);
    let low = bottom << shift;
    let high = ((halves.y >> 8u) << shift) | ((bottom >> 16u) >> (16u - shift));
    let digits = vec4i(vec4u(low & 0xffffu, low >> 16u, high & 0xffffu, high >> 16u)) * select(1, -1, negative);
    let at = place >> 4u;
    limbs[at] += digits.x;
    limbs[at + 1] += digits.y;
    limbs[at + 2] += digits.z;
    limbs[at + 3] += digits.w;
    lowest = min(lowest, at);
    highest = max(highest, at + 3);
}

fn use_every_limb() {
    lowest = 0;
    highest = LIMBS - 1;
}

// Multiplies by 1 or -1, and leaves `width` bits in each limb but the highest, which then has the total's sign.
fn carry(width: u32, sign: i32) {
    var carried = 0;
    for (var at = lowest; at < highest; at++) {
        let limb = sign * limbs[at] + carried;
        carried = limb >> width;
        limbs[at] = limb & ((1i << width) - 1);
    }
    limbs[highest] = sign * limbs[highest] + carried;
}

// The float nearest to the limbs, if each stands for `width` bits and the first counts in 2**unit.
fn rounded_limbs(width: u32, unit: i32) -> u32 {
    carry(width, 1);
    let negative = limbs[highest] < 0;
    carry(width, select(1, -1, negative));
    var digits = u32(limbs[highest]);
    var exponent = unit + highest * i32(width);
    var lost = 0u;
    for (var at = highest - 1; at >= lowest; at--) {
        let limb = u32(limbs[at]);
        let taken = min(countLeadingZeros(digits), width);
        digits = (digits << taken) | (limb >> (width - taken));
        lost |= limb & ((1u << (width - taken)) - 1u);
        exponent -= i32(taken);
    }
    return nearest(select(0u, SIGN, negative), digits | u32(lost != 0u), exponent);
}

fn rounded_total() -> u32 {
    let infinite = select(INFINITE, INFINITE | SIGN, infinities == NEGATIVE);
    let found = select(rounded_limbs(16u, 2 - 2 * BIAS), infinite, infinities != 0u);
    return select(found, NAN, infinities == (POSITIVE | NEGATIVE));
}

// The narrow accumulator, which stays in registers
//
// Most rows and columns span at most 48 bits, from the highest that is set to the lowest. In such a line's own unit
// every element is a whole number of four 12-bit digits, and a term is 16 integer products.

const TOO_WIDE = 0x7fffffff;  // as a line's unit
const UNDECIDED = 0xffffffffu;  // as a result: a NaN that no operation returns
const NO_SPAN = vec2i(1024, 0);

// Extends the places of a line's lowest bit, and of the one above its highest, to another element.
fn spanning(span: vec2i, x: u32) -> vec2i {
    let digits = significand(x);
    let own = scale(x) + vec2i(i32(countTrailingZeros(digits)), 32 - i32(countLeadingZeros(digits)));
    let extended = select(vec2i(min(span.x, own.x), max(span.y, own.y)), span, digits == 0u);
    return select(extended, NO_SPAN.yx, size(x) >= INFINITE);
}

fn unit_of(span: vec2i) -> i32 { return select(span.x, TOO_WIDE, span.y - span.x > 48); }

fn digits_of(x: u32, unit: i32) -> vec4i {
    let places = vec4i(scale(x) - min(unit, NO_SPAN.x)) - vec4i(0, 12, 24, 36);
    let up = vec4u(clamp(places, vec4i(0), vec4i(31)));
    let down = vec4u(clamp(-places, vec4i(0), vec4i(31)));
    return vec4i(((vec4u(significand(x)) << up) >> down) & vec4u(0xfffu)) * select(1, -1, x >= SIGN);
}

// Eight limbs of 12 bits. A term adds less than 2**26 to each, so carries can wait for 16 terms.
struct Narrow { low: vec4i, high: vec4i }

fn with_product(total: Narrow, x: vec4i, y: vec4i) -> Narrow {
    let low = x.x * y + vec4i(0, x.y * y.xyz) + vec4i(0, 0, x.z * y.xy) + vec4i(0, 0, 0, x.w * y.x);
    let high = vec4i(x.y * y.w, 0, 0, 0) + vec4i(x.z * y.zw, 0, 0) + vec4i(x.w * y.yzw, 0);
    return Narrow(total.low + low, total.high + high);
}

// Moves each limb's excess up by one limb, which makes room enough.
fn relieved(total: Narrow) -> Narrow {
    let excess = total.low >> vec4u(12u);
    let high = vec4i(total.high.xyz & vec3i(0xfff), total.high.w) + vec4i(excess.w, total.high.xyz >> vec3u(12u));
    return Narrow((total.low & vec4i(0xfff)) + vec4i(0, excess.xyz), high);
}

fn rounded_narrow(total: Narrow, row_unit: i32, column_unit: i32) -> u32 {
    if max(row_unit, column_unit) == TOO_WIDE { return UNDECIDED; }
    for (var at = 0; at < 4; at++) {
        limbs[at] = total.low[at];
        limbs[at + 4] = total.high[at];
    }
    lowest = 0;
    highest = 7;
    return rounded_limbs(12u, row_unit + column_unit - 2 * BIAS);
}
