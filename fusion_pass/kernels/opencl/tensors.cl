// Reads and writes the tensors, through the macros that the GPU plugin defines for each of them.
//
// Every tensor has four axes. The macros give those of queries and keys a bucket's size, and input 3
// holds the true sizes: four for each input, in the order batch, heads, rows, columns. With VIEWS,
// only the shapes are rounded up, and the elements lie as the true sizes have them.

#define INLINE __attribute__((always_inline)) static inline
#define UNROLL _Pragma("unroll")
#define JOIN_(a, b) a##b
#define JOIN(a, b) JOIN_(a, b)

// The plugin's lists are text such as `{ 2,4,128,32, }`. Intel's compiler would load each element
// of an array at run time, and divide by it, so the preprocessor takes the text apart.
#define PART_0(a, b, c, d, end) ((int)a end)
#define PART_1(a, b, c, d, end) (b)
#define PART_2(a, b, c, d, end) (c)
#define PART_3(a, b, c, d, end) (d)
#define CALL(macro, list) macro(list)

#define DIM(T, axis) CALL(JOIN(PART_, axis), T##_DIMS_INIT)
#define ROWS_OF(n) task->input3[4 * n + 2]
#define COLUMNS_OF(n) task->input3[4 * n + 3]
#define TRUE_SIZE(T, axis, size) (VIEWS && DIM(T, axis) > 1 ? (size) : DIM(T, axis))
// An input may be a part of a larger tensor, as after a Split.
#define BEFORE(T, axis) CALL(JOIN(PART_, axis), T##_LOWER_PADDING_INIT)
#define AROUND(T, axis) (BEFORE(T, axis) + CALL(JOIN(PART_, axis), T##_UPPER_PADDING_INIT))
#define MOST(T, axis) ((long)(DIM(T, axis) + AROUND(T, axis)))
// B and S are the axes of the batch and the rows. The heads have the third.
#define EXTENT(T, axis, S, rows) \
  (AROUND(T, axis) + (axis == S ? TRUE_SIZE(T, axis, rows) : DIM(T, axis)))
#define INDEX(T, axis, B, b, h, S, s) \
  (BEFORE(T, axis) + (DIM(T, axis) == 1 ? 0 : axis == B ? (b) : axis == S ? (s) : (h)))
#define STEPS(N, T, B, b, h, S, s, d, rows, columns)                                            \
  ((((N)INDEX(T, 0, B, b, h, S, s) * EXTENT(T, 1, S, rows) + INDEX(T, 1, B, b, h, S, s)) *      \
        EXTENT(T, 2, S, rows) + INDEX(T, 2, B, b, h, S, s)) * (AROUND(T, 3) + (columns)) +      \
   BEFORE(T, 3) + (d))
// Where an element lies. 64 bits take twice the registers, so only a huge tensor gets them.
#define OFFSET(T, B, b, h, S, s, d, rows, columns)              \
  (MOST(T, 0) * MOST(T, 1) * MOST(T, 2) * MOST(T, 3) < INT_MAX  \
       ? STEPS(uint, T, B, b, h, S, s, d, rows, columns)        \
       : STEPS(ulong, T, B, b, h, S, s, d, rows, columns))
// From one row to the next. Unlike the place of the first, it is a constant even with VIEWS.
#define PITCH(T, S) \
  (DIM(T, S) == 1 ? 0 : (S < 1 ? MOST(T, 1) : 1) * (S < 2 ? MOST(T, 2) : 1) * MOST(T, 3))
#define ALIGNED(T) (((DIM(T, 3) | BEFORE(T, 3) | AROUND(T, 3)) & 3) == 0)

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
#define WIDTH DIM(INPUT2, 3)

#define AS_MEMBER(n) __global const INPUT##n##_TYPE *input##n;

// One work-group's task.
typedef struct {
  EACH_INPUT(AS_MEMBER)
  __global OUTPUT0_TYPE *output;
  int queries, keys;
  int batch, head, first_query, first_column;
  int share, first_key, end_key;  // in decoding
} Task;

// An axis of size 1 broadcasts, and a row past the end reads the last one.
#define WITHIN(index, size) min(index, (int)(size) - 1)

#define ELEMENT(n, row, column)                                                             \
  JOIN(LOAD_, INPUT##n##_TYPE)(                                                             \
      task->input##n,                                                                       \
      OFFSET(INPUT##n, 0, task->batch, h, 2, WITHIN(row, ROWS_OF(n)),                       \
             DIM(INPUT##n, 3) == 1 ? 0 : WITHIN(column, COLUMNS_OF(n)), ROWS_OF(n),         \
             TRUE_SIZE(INPUT##n, 3, COLUMNS_OF(n))))
// The element of input n that belongs to head h, query i and key j.
#define AT(n) ELEMENT(n, i, j)
// An index outside a table reads the nearest element.
#define LOOKED_UP(n, region, index) ELEMENT(n, (int)(region), max((int)(index), 0))

// Defines name_row(task, head, row), and name(task, head, row, d): four features from d on, with
// zeros past the last.
#define DEFINE_READER(name, n, B, H, S)                                                          \
  INLINE __global const INPUT##n##_TYPE *name##_row(const Task *task, int head, int row) {       \
    const int own = head / (HEADS / DIM(INPUT##n, H));                                           \
    return task->input##n +                                                                      \
           OFFSET(INPUT##n, B, task->batch, own, S, 0, 0, ROWS_OF(n), DIM(INPUT##n, 3)) +        \
           WITHIN(row, ROWS_OF(n)) * PITCH(INPUT##n, S);                                         \
  }                                                                                              \
  INLINE float4 name(const Task *task, int head, int row, int d) {                               \
    const int size = DIM(INPUT##n, 3);                                                           \
    __global const INPUT##n##_TYPE *p = name##_row(task, head, row) + d;                         \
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
  __global OUTPUT0_TYPE *p = task->output + OFFSET(OUTPUT0, OUTPUT_B, task->batch, head, OUTPUT_S,
                                                   row, d, task->queries, WIDTH);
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
