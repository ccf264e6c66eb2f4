// Reads and writes the tensors, through the macros that the GPU plugin defines for each of them.
// Their values are known when the kernel is built, but only to the compiler, not the preprocessor.
//
// Every tensor has four axes. Those of queries and keys are padded to a bucket, and input 3 holds
// the true sizes: four for each input, in the order batch, heads, rows, columns.

#define INLINE __attribute__((always_inline)) static inline
#define UNROLL _Pragma("unroll")
#define JOIN_(a, b) a##b
#define JOIN(a, b) JOIN_(a, b)

#define DIM(T, axis) ((int)(T##_DIMS)[axis])
#define PITCH(T, axis) ((long)(T##_PITCHES)[axis])
#define SKIPPED(T, axis) ((long)(T##_LOWER_PADDING)[axis] * PITCH(T, axis))
// An input may be a view into a larger tensor, as after a Split.
#define ORIGIN(T) (SKIPPED(T, 0) + SKIPPED(T, 1) + SKIPPED(T, 2) + SKIPPED(T, 3))
#define STEP(N, T, axis, index) (DIM(T, axis) == 1 ? 0 : (N)(index) * (N)PITCH(T, axis))
#define STEPS(N, T, B, b, H, h, S, s, d) \
  ((N)ORIGIN(T) + STEP(N, T, B, b) + STEP(N, T, H, h) + STEP(N, T, S, s) + (N)(d))
// Where an element lies. 64 bits take twice the registers, so only a huge tensor gets them.
#define OFFSET(T, B, b, H, h, S, s, d)                                                \
  (ORIGIN(T) + DIM(T, 0) * PITCH(T, 0) < INT_MAX ? STEPS(uint, T, B, b, H, h, S, s, d) \
                                                 : STEPS(ulong, T, B, b, H, h, S, s, d))
#define ALIGNED(T) (((DIM(T, 3) | ORIGIN(T) | PITCH(T, 0) | PITCH(T, 1) | PITCH(T, 2)) & 3) == 0)

#define LOAD_char(p, at) (p)[at]
#define LOAD_uchar(p, at) (p)[at]
#define LOAD_int(p, at) (p)[at]
#define LOAD_long(p, at) (p)[at]
#define LOAD_float(p, at) (p)[at]
#define LOAD_half(p, at) vload_half(at, p)
#define LOAD4_float(p) (*(__global const float4 *)(p))
#define LOAD4_half(p) vloada_half4(0, p)
#define STORE_float(x, p) (*(p) = (x))
#define STORE_half(x, p) vstore_half(x, 0, p)
#define STORE4_float(x, p) (*(__global float4 *)(p) = (x))
#define STORE4_half(x, p) vstorea_half4(x, 0, p)

#define BATCH DIM(OUTPUT0, OUTPUT_B)
#define HEADS DIM(OUTPUT0, OUTPUT_H)
#define DEPTH DIM(INPUT0, 3)
#define WIDTH DIM(OUTPUT0, 3)

#define AS_MEMBER(n) __global const INPUT##n##_TYPE *input##n;

// One work-group's task.
typedef struct {
  EACH_INPUT(AS_MEMBER)
  __global OUTPUT0_TYPE *output;
  int queries, keys;
  int batch, head, first_query, first_column;
} Task;

// An axis of size 1 broadcasts, and a row past the end reads the last one.
#define WITHIN(n, axis, index) min(index, (int)task->input3[4 * n + axis] - 1)

// The element of input n that belongs to head h, query i and key j.
#define AT(n)                                                                          \
  JOIN(LOAD_, INPUT##n##_TYPE)(task->input##n,                                         \
                               OFFSET(INPUT##n, 0, task->batch, 1, h, 2, WITHIN(n, 2, i), \
                                      DIM(INPUT##n, 3) == 1 ? 0 : WITHIN(n, 3, j)))

// Defines name(task, head, row, d): four features from d on, with zeros past the last.
#define DEFINE_READER(name, n, B, H, S)                                                          \
  INLINE float4 name(const Task *task, int head, int row, int d) {                               \
    const int size = DIM(INPUT##n, 3);                                                           \
    const int own = head / (HEADS / DIM(INPUT##n, H));                                           \
    __global const INPUT##n##_TYPE *p =                                                          \
        task->input##n + OFFSET(INPUT##n, B, task->batch, H, own, S, WITHIN(n, 2, row), d);      \
    if (ALIGNED(INPUT##n)) return d < size ? JOIN(LOAD4_, INPUT##n##_TYPE)(p) : (float4)0.0f;    \
    return (float4)(d < size ? JOIN(LOAD_, INPUT##n##_TYPE)(p, 0) : 0.0f,                        \
                    d + 1 < size ? JOIN(LOAD_, INPUT##n##_TYPE)(p, 1) : 0.0f,                    \
                    d + 2 < size ? JOIN(LOAD_, INPUT##n##_TYPE)(p, 2) : 0.0f,                    \
                    d + 3 < size ? JOIN(LOAD_, INPUT##n##_TYPE)(p, 3) : 0.0f);                   \
  }

DEFINE_READER(read_query, 0, QUERY_B, QUERY_H, QUERY_S)
DEFINE_READER(read_key, 1, KEY_B, KEY_H, KEY_S)
DEFINE_READER(read_value, 2, VALUE_B, VALUE_H, VALUE_S)

INLINE void write_output(const Task *task, int head, int row, int d, float4 x) {
  __global OUTPUT0_TYPE *p = 
      task->output + OFFSET(OUTPUT0, OUTPUT_B, task->batch, OUTPUT_H, head, OUTPUT_S, row, d);
  if (d >= WIDTH || row >= task->queries) return;
  if (ALIGNED(OUTPUT0)) {
    JOIN(STORE4_, OUTPUT0_TYPE)(x, p);
    return;
  }
  JOIN(STORE_, OUTPUT0_TYPE)(x.x, p);
  if (d + 1 < WIDTH) JOIN(STORE_, OUTPUT0_TYPE)(x.y, p + 1);
  if (d + 2 < WIDTH) JOIN(STORE_, OUTPUT0_TYPE)(x.z, p + 2);
  if (d + 3 < WIDTH) JOIN(STORE_, OUTPUT0_TYPE)(x.w, p + 3);
}
