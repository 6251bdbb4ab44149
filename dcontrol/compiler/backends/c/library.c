/* The functions that exported code may call. An export copies only those that it uses.
 * A blank line ends each one, and each comes after those that it calls.
 * float_NAME and pair_NAME are taken as the forms of the graph's operation NAME. */

static inline uint32_t float_bits(float a)
{
    union { float value; uint32_t bits; } both;
    both.value = a;
    return both.bits;
}

static inline float bits_float(uint32_t a)
{
    union { float value; uint32_t bits; } both;
    both.bits = a;
    return both.value;
}

/* Unlike fmaxf this passes NaN on, so that a fault is noticed. */
static inline float float_max(float a, float b)
{
    return a > b || isnan(a) || (a == b && signbit(b)) ? a : b;
}

static inline float float_min(float a, float b)
{
    return a < b || isnan(a) || (a == b && signbit(a)) ? a : b;
}

static inline float float_round_even(float a)
{
    const float away = roundf(a), half = roundf(0.5f * a), moved = fabsf(away - a);
    return moved == 0.5f ? 2.0f * half : away;
}

/* A plain cast is undefined for NaN and outside the type's range. */
static inline int32_t float_to_int(float a, int32_t least, int32_t most)
{
    return isnan(a) ? 0 : a <= (float)least ? least : a >= (float)most ? most : (int32_t)a;
}

static inline uint32_t float_to_unsigned(float a, uint32_t most)
{
    return a >= (float)most ? most : a > 0.0f ? (uint32_t)a : 0;
}

/* avr-libc lacks this and the other functions that test for __AVR__. */
static inline float float_log1p(float a)
{
#ifdef __AVR__
    const float sum = 1.0f + a;
    return sum == 1.0f || (isinf(a) && a > 0.0f) ? a : (float)logf(sum) * (a / (sum - 1.0f));
#else
    return log1pf(a);
#endif
}

static inline float float_expm1(float a)
{
#ifdef __AVR__
    const float power = expf(a), less = power - 1.0f;
    return less == 0.0f ? a : a < -1.0f || a > 1.0f ? less : less * (a / (float)logf(power));
#else
    return expm1f(a);
#endif
}

static inline float float_asinh(float a)
{
#ifdef __AVR__
    const float size = fabsf(a), root = sqrtf(1.0f + a * a);
    return copysignf(size > 1e4f ? (float)logf(size) + 0.69314718f
        : float_log1p(size + a * a / (1.0f + root)), a);
#else
    return asinhf(a);
#endif
}

static inline float float_acosh(float a)
{
#ifdef __AVR__
    const float over = a - 1.0f;
    return a > 1e4f ? (float)logf(a) + 0.69314718f
        : float_log1p(over + sqrtf(over) * sqrtf(a + 1.0f));
#else
    return acoshf(a);
#endif
}

static inline float float_atanh(float a)
{
#ifdef __AVR__
    return 0.5f * (float_log1p(a) - float_log1p(-a));
#else
    return atanhf(a);
#endif
}

static inline float float_erfc(float a)
{
#ifdef __AVR__
    /* A Chebyshev fit in t, after Numerical Recipes' erfcc. */
    const float t = 1.0f / (1.0f + 0.5f * (float)fabsf(a));
    const float tail = t * (float)expf(-a * a - 1.26551223f + t * (1.00002368f + t * (0.37409196f
        + t * (0.09678418f + t * (-0.18628806f + t * (0.27886807f + t * (-1.13520398f
        + t * (1.48851587f + t * (-0.82215223f + t * 0.17087277f)))))))));
    return a < 0.0f ? 2.0f - tail : tail;
#else
    return erfcf(a);
#endif
}

static inline float float_erf(float a)
{
#ifdef __AVR__
    const float s = a * a; /* Near zero 1 - erfc cancels, so there it is the Taylor series. */
    if (s < 0.09f)
        return 1.12837917f * a * (1.0f - s * (1.0f / 3 - s * (0.1f - s * (1.0f / 42 - s / 216))));
    return 1.0f - float_erfc(a);
#else
    return erff(a);
#endif
}

/* -1, 0 or 1. As a function it draws no warning where a type's range settles the answer. */
static inline int int_compare(int32_t a, int32_t b)
{
    return (a > b) - (a < b);
}

static inline int unsigned_compare(uint32_t a, uint32_t b)
{
    return (a > b) - (a < b);
}

/* Division by zero, and of the least integer by -1, would trap. These give what JAX gives. */
static inline int32_t int_div(int32_t a, int32_t b)
{
    return b == 0 ? -1 : b == -1 ? (int32_t)(0 - (uint32_t)a) : a / b;
}

static inline int32_t int_rem(int32_t a, int32_t b)
{
    return b == 0 ? a : b == -1 ? 0 : a % b;
}

static inline uint32_t unsigned_div(uint32_t a, uint32_t b)
{
    return b == 0 ? UINT32_MAX : a / b;
}

static inline uint32_t unsigned_rem(uint32_t a, uint32_t b)
{
    return b == 0 ? a : a % b;
}

static inline uint32_t shift_left(uint32_t a, uint32_t n)
{
    return n < 32 ? a << n : 0;
}

static inline uint32_t shift_right(uint32_t a, uint32_t n)
{
    return n < 32 ? a >> n : 0;
}

static inline uint32_t shift_right_signed(int32_t a, uint32_t n)
{
    return a < 0 ? ~shift_right(~(uint32_t)a, n) : shift_right((uint32_t)a, n);
}

/* Double-word arithmetic: a `pair` stands for hi + lo, and has about 48 significant bits. */
static inline pair pair_of(float hi, float lo)
{
    pair result;
    result.hi = hi, result.lo = lo;
    return result;
}

/* The same number with hi as its nearest float. Infinities and signed zeros stay as they are. */
static inline pair pair_normalized(float hi, float lo)
{
    const float sum = hi + lo;
    return lo == 0.0f || !isfinite(sum) ? pair_of(hi, 0.0f) : pair_of(sum, lo - (sum - hi));
}

/* a + b and its rounding error: Knuth's two-sum. */
static inline pair two_sum(float a, float b)
{
    const float sum = a + b, part = sum - a;
    return pair_of(sum, (a - (sum - part)) + (b - part));
}

/* a * b and its rounding error: Dekker's product. The products of the halves are exact, so it does
 * not matter whether they are fused with the sums. `volatile` keeps a * b itself from that. */
static inline pair two_product(float a, float b)
{
    const volatile float rounded = a * b;
    const float product = rounded;
#if defined(FP_FAST_FMAF) || defined(__FP_FAST_FMAF)
    return pair_of(product, fmaf(a, b, -product));
#else
    const float a1 = bits_float(float_bits(a) & UINT32_C(0xFFFFF000)), a2 = a - a1;
    const float b1 = bits_float(float_bits(b) & UINT32_C(0xFFFFF000)), b2 = b - b1;
    return pair_of(product, ((a1 * b1 - product) + a1 * b2 + a2 * b1) + a2 * b2);
#endif
}

static inline pair pair_neg(pair a)
{
    return pair_of(-a.hi, -a.lo);
}

static inline pair pair_abs(pair a)
{
    return signbit(a.hi) ? pair_neg(a) : a;
}

static pair pair_add(pair a, pair b)
{
    const pair sum = two_sum(a.hi, b.hi);
    return pair_normalized(sum.hi, sum.lo + (a.lo + b.lo));
}

static pair pair_mul(pair a, pair b)
{
    const pair product = two_product(a.hi, b.hi);
    return pair_normalized(product.hi, product.lo + (a.hi * b.lo + a.lo * b.hi));
}

/* total + a * b, not normalized: a step of Ogita, Rump and Oishi's compensated dot product. */
static inline pair pair_accumulate(pair total, pair a, pair b)
{
    const pair product = two_product(a.hi, b.hi), sum = two_sum(total.hi, product.hi);
    return pair_of(sum.hi, total.lo + (sum.lo + product.lo + (a.hi * b.lo + a.lo * b.hi)));
}

static pair pair_div(pair a, pair b)
{
    const float quotient = a.hi / b.hi;
    const pair back = two_product(quotient, b.hi);
    return pair_normalized(quotient, ((a.hi - back.hi) - back.lo + a.lo - quotient * b.lo) / b.hi);
}

static pair pair_rem(pair a, pair b)
{
    const float rest = fmodf(a.hi, b.hi), turns = (a.hi - rest) / b.hi;
    const pair result = pair_normalized(rest, a.lo - turns * b.lo);
    /* The low words can carry the result out of its range by a turn. */
    const pair turn = a.hi < 0.0f ? pair_neg(pair_abs(b)) : pair_abs(b);
    if (!(turns > -1e6f && turns < 1e6f))
        return pair_of(rest, 0.0f);
    if (result.hi / turn.hi < 0.0f)
        return pair_add(result, turn);
    return result.hi / turn.hi > 1.0f ? pair_add(result, pair_neg(turn)) : result;
}

static pair pair_max(pair a, pair b)
{
    return pair_of(float_max(a.hi, b.hi), (a.hi == b.hi ? a.lo > b.lo : a.hi > b.hi) ? a.lo : b.lo);
}

static inline pair pair_min(pair a, pair b)
{
    return pair_neg(pair_max(pair_neg(a), pair_neg(b)));
}
