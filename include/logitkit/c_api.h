/* The C interface: valid C11, and stable from release to release.
 *
 * lk_NAME is the C++ function NAME. The header that each section names is the reference for its
 * shapes, dtypes, options and errors. What differs from C++:
 * - A function that can fail returns an lk_status, and lk_last_error tells the rest.
 * - A pointer marked "optional" may be NULL, as may every `options` and every pointer within them.
 *   Any other NULL is an LK_VALUE_ERROR.
 * - A struct that starts with `size` may grow. Fill it with its init function, then set fields:
 *
 *       lk_cross_entropy_options options;
 *       lk_cross_entropy_options_init(&options, sizeof options);
 *       options.ignore_index = -1;
 *
 *   Fields that the caller's header did not have yet keep their defaults. A zeroed struct is
 *   refused, since its zeros would be wrong settings.
 * - No pointer is kept after a call, except where a comment says so.
 */
#ifndef LOGITKIT_C_API_H_
#define LOGITKIT_C_API_H_

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "logitkit/export.h"

#ifdef __cplusplus
extern "C" {
#endif

/* NOLINTBEGIN(readability-identifier-naming): C's types are named as C names them. */

/* ---- Errors: error.h ---- */

typedef int32_t lk_status;
enum {
  LK_OK = 0,
  LK_INDEX_ERROR = 1,  /* An id outside its range. */
  LK_TYPE_ERROR = 2,   /* A wrong dtype. */
  LK_VALUE_ERROR = 3,  /* A wrong shape, option or device, or logits unfit to sample. */
  LK_DEVICE_ERROR = 4, /* A failure of the device or of the matmul. */
  LK_OUT_OF_MEMORY = 5,
  LK_SYSTEM_ERROR = 6 /* Anything else, such as a thread that could not be started. */
};

/* Which member of lk_error's `value` holds the value that was refused. */
typedef int32_t lk_value_kind;
enum { LK_NO_VALUE = 0, LK_INTEGER = 1, LK_UNSIGNED = 2, LK_NUMBER = 3, LK_TEXT = 4 };

/* No string in it is NULL. */
typedef struct lk_error {
  lk_status status;
  const char* message;
  const char* op;
  const char* argument;
  const int64_t* position; /* `rank` indices: of the value within the argument. */
  int32_t rank;
  lk_value_kind value_kind;
  union {
    int64_t integer;
    uint64_t unsigned_integer;
    double number;
    const char* text;
  } value;
  int64_t bound; /* The size that an id had to stay below, or -1. */
} lk_error;

/* This thread's latest failure; LK_OK if it has had none. Valid until its next failure. */
LOGITKIT_API const lk_error* lk_last_error(void);

/* ---- Tensors: tensor.h ---- */

enum { LK_MAX_RANK = 8 };

/* For a `dim` that is not given. */
#define LK_NO_DIM INT32_MIN

typedef int32_t lk_dtype;
enum {
  LK_BOOL = 0,
  LK_INT8 = 1,
  LK_UINT8 = 2,
  LK_INT16 = 3,
  LK_UINT16 = 4,
  LK_INT32 = 5,
  LK_UINT32 = 6,
  LK_INT64 = 7,
  LK_UINT64 = 8,
  LK_FLOAT16 = 9,
  LK_BFLOAT16 = 10,
  LK_FLOAT32 = 11,
  LK_FLOAT64 = 12,
  LK_COMPLEX64 = 13,
  LK_COMPLEX128 = 14,
  LK_FLOAT8 = 15
};

/* For a number that is not a dtype, these return "unknown" and 0. */
LOGITKIT_API const char* lk_dtype_name(lk_dtype dtype);
LOGITKIT_API int32_t lk_dtype_size(lk_dtype dtype);

typedef int32_t lk_device_type;
enum { LK_CPU = 0, LK_CUDA = 1, LK_METAL = 2 };

/* A zeroed lk_device is the CPU. */
typedef struct lk_device {
  lk_device_type type;
  int32_t index;
} lk_device;

/* A place in a Metal buffer. On Metal, the `data` of a view points to one of these in host memory.
 * `buffer` is the launcher's handle, which must be the same for all views of one buffer. */
typedef struct lk_metal_memory {
  void* buffer;
  int64_t offset; /* In bytes. */
} lk_metal_memory;

/* A tensor that a call reads. `shape` and `strides` are in host memory on any device. */
typedef struct lk_const_view {
  const void* data;
  lk_dtype dtype;
  int32_t rank;
  const int64_t* shape;
  const int64_t* strides; /* In elements; NULL for dense and row-major. */
  lk_device device;
} lk_const_view;

/* A tensor that a call writes. */
typedef struct lk_view {
  void* data;
  lk_dtype dtype;
  int32_t rank;
  const int64_t* shape;
  const int64_t* strides;
  lk_device device;
} lk_view;

/* A call can allocate an output once it knows the shape. Give the view the rank LK_TO_ALLOCATE, the
 * output's dtype and device, and as `data` a pointer to an lk_output_allocator. Its `shape` is
 * NULL, except that for the sampler's `top_ids` it points to the number of tokens a row. A reduced
 * axis is dropped. The `grad` of topk_backward and of the lookups cannot be allocated, because it
 * is what tells the call the input's shape. */
enum { LK_TO_ALLOCATE = -1000 };

typedef struct lk_output_allocator {
  /* Returns dense row-major memory, which the caller owns even if the call then fails. NULL makes
   * the call return LK_OUT_OF_MEMORY, unless the shape has no elements. On Metal it returns a
   * buffer's handle. */
  void* (*allocate)(void* user_data, int32_t rank, const int64_t* shape);
  void* user_data;
} lk_output_allocator;

/* A shape or a position that a call returns. */
typedef struct lk_dims {
  int32_t rank;
  int64_t values[LK_MAX_RANK];
} lk_dims;

/* If `tensor` is not NULL, it is read on its device and `value` is unused. */
typedef struct lk_number {
  double value;
  const lk_const_view* tensor;
} lk_number;

typedef struct lk_integer {
  int64_t value;
  const lk_const_view* tensor;
} lk_integer;

typedef struct lk_unsigned {
  uint64_t value;
  const lk_const_view* tensor;
} lk_unsigned;

/* ---- Contexts: context.h ---- */

/* One step of a Metal launch plan: `groups` threadgroups of `group_threads` threads. */
typedef struct lk_metal_dispatch {
  const char* kernel;   /* A function of the compiled source. */
  void* const* buffers; /* Bind buffers[i] at index i, with offset 0. */
  int32_t buffer_count;
  uint32_t written;      /* Bit i is set if the kernel may write to buffers[i]. */
  const void* arguments; /* Bind a copy at index `buffer_count`, as setBytes does. */
  size_t argument_bytes; /* A multiple of 8, up to 4096. */
  int32_t groups;
  int32_t group_threads;
} lk_metal_dispatch;

/* The library has Metal kernels but never calls Metal: the host framework launches them, on its own
 * queue. Each step must see what earlier steps and the host's earlier work wrote. A function that
 * returns a string returns NULL for success, and otherwise a message that lasts until the next
 * call. docs/metal.md describes the self-test that lk_context_create runs. */
typedef struct lk_metal_launcher {
  void* user_data;
  /* Compiles without fast math. Every context gives the same source, so the result may be kept. */
  const char* (*compile)(void* user_data, const char* source);
  /* Queues the dispatch. It need not wait. */
  const char* (*launch)(void* user_data, const lk_metal_dispatch* dispatch);
  /* Returns a new buffer's handle, or NULL. Queued work may still use a deallocated buffer. */
  void* (*allocate)(void* user_data, size_t bytes);
  void (*deallocate)(void* user_data, void* buffer);
  /* `upload` has read `from` when it returns, and `download` waits for the queue. */
  const char* (*upload)(void* user_data, lk_metal_memory to, const void* from, size_t bytes);
  const char* (*download)(void* user_data, void* to, lk_metal_memory from, size_t bytes);
} lk_metal_launcher;

/* Serves one call at a time. Give each calling thread its own. */
typedef struct lk_context lk_context;

/* The context keeps the functions and `user_data`, which is their first argument. */
typedef struct lk_context_options {
  size_t size;
  lk_device device;
  int32_t num_threads;
  bool deferred_checks;
  void* stream;
  const char* simd_target;
  void* user_data;
  /* Calls task(job, i) once for each i in [0, count), and returns when all have returned. */
  void (*parallel_for)(void* user_data, int32_t count, void (*task)(void* job, int32_t i),
                       void* job);
  void* (*allocate)(void* user_data, size_t bytes);
  void (*deallocate)(void* user_data, void* memory);
  const lk_metal_launcher* metal_launcher;
} lk_context_options;

LOGITKIT_API void lk_context_options_init(lk_context_options* options, size_t size);

/* Sets `*context` to NULL if it fails. */
LOGITKIT_API lk_status lk_context_create(lk_context** context, const lk_context_options* options);
/* Does nothing for NULL. */
LOGITKIT_API void lk_context_destroy(lk_context* context);

LOGITKIT_API lk_status lk_context_num_threads(const lk_context* context, int32_t* num_threads);
LOGITKIT_API lk_status lk_context_set_num_threads(lk_context* context, int32_t num_threads);
LOGITKIT_API lk_status lk_context_set_stream(lk_context* context, void* stream);
LOGITKIT_API lk_status lk_context_set_deferred_checks(lk_context* context, bool deferred);
LOGITKIT_API lk_status lk_context_check(lk_context* context);
LOGITKIT_API lk_status lk_context_workspace_bytes(const lk_context* context, size_t* bytes);

typedef struct lk_build_info {
  const char* version;
  const char* simd_target;
  const char* const* simd_targets; /* Ends with NULL. */
  const char* const* cuda_devices; /* Ends with NULL. */
  int32_t num_threads;
  bool built_with_cuda;
} lk_build_info;

/* `*info` is valid until this thread asks again. */
LOGITKIT_API lk_status lk_info(const lk_build_info** info);
/* Info::metal_fallback, which is valid until this thread asks again. */
LOGITKIT_API lk_status lk_metal_fallback(const char** reason);

/* ---- Cross-entropy: cross_entropy.h ---- */

typedef int32_t lk_reduction;
enum { LK_REDUCTION_NONE = 0, LK_REDUCTION_MEAN = 1, LK_REDUCTION_SUM = 2 };

enum { LK_CROSS_ENTROPY_STATS = 3 };

typedef struct lk_cross_entropy_options {
  size_t size;
  const lk_const_view* weight;
  int32_t dim;
  lk_reduction reduction;
  int64_t ignore_index;
  double label_smoothing;
  double logit_scale;
  const double* softcap;
  double z_loss;
  const lk_number* normalizer;
} lk_cross_entropy_options;

LOGITKIT_API void lk_cross_entropy_options_init(lk_cross_entropy_options* options, size_t size);

LOGITKIT_API lk_status lk_cross_entropy(lk_context* context, const lk_const_view* input,
                                        const lk_const_view* target, const lk_view* loss,
                                        const lk_cross_entropy_options* options);

/* `upstream` is optional, and 1 by default. */
LOGITKIT_API lk_status lk_cross_entropy_with_grad(lk_context* context, const lk_const_view* input,
                                                  const lk_const_view* target, const lk_view* loss,
                                                  const lk_view* grad,
                                                  const lk_cross_entropy_options* options,
                                                  const lk_number* upstream);

LOGITKIT_API lk_status lk_cross_entropy_forward(lk_context* context, const lk_const_view* input,
                                                const lk_const_view* target, const lk_view* loss,
                                                const lk_view* stats,
                                                const lk_cross_entropy_options* options);

/* `stats`, `upstream` and each gradient are optional. */
LOGITKIT_API lk_status lk_cross_entropy_backward(
    lk_context* context, const lk_const_view* input, const lk_const_view* target,
    const lk_const_view* stats, const lk_number* upstream, const lk_view* input_grad,
    const lk_view* target_grad, const lk_cross_entropy_options* options);

LOGITKIT_API lk_status lk_cross_entropy_loss(lk_context* context, const lk_const_view* x,
                                             const lk_const_view* target, const lk_view* loss,
                                             const char* reduction, int64_t ignore_index);

/* ---- Log-probabilities: token_logprobs.h ---- */

typedef struct lk_token_logprobs_options {
  size_t size;
  double temperature;
  double logit_scale;
  const double* softcap;
  int64_t ignore_index;
  const lk_const_view* support;
  /* The results of TokenLogprobs that have no parameter. Only the forward functions use them. */
  const lk_view* is_top1;
  const lk_view* mean_logit;
  const lk_view* log_sum_sq_probs;
  /* Their upstream gradients. Only the backward functions use them. */
  const lk_number* mean_logit_upstream;
  const lk_number* log_sum_sq_probs_upstream;
} lk_token_logprobs_options;

LOGITKIT_API void lk_token_logprobs_options_init(lk_token_logprobs_options* options, size_t size);

/* `entropy` is optional. */
LOGITKIT_API lk_status lk_token_logprobs(lk_context* context, const lk_const_view* logits,
                                         const lk_const_view* ids, const lk_view* logprobs,
                                         const lk_view* entropy,
                                         const lk_token_logprobs_options* options);

/* Both upstream gradients are optional: 1 for the log-probabilities, and 0 for the entropy. */
LOGITKIT_API lk_status lk_token_logprobs_backward(lk_context* context, const lk_const_view* logits,
                                                  const lk_const_view* ids,
                                                  const lk_number* logprobs_upstream,
                                                  const lk_number* entropy_upstream,
                                                  const lk_view* grad,
                                                  const lk_token_logprobs_options* options);

/* ---- The fused head: linear_cross_entropy.h and matmul.h ---- */

/* out = a b, or out += a b. The strides are always given. */
typedef struct lk_product {
  lk_const_view a;
  lk_const_view b;
  lk_view out;
  void* stream;
  bool accumulate;
} lk_product;

LOGITKIT_API bool lk_has_builtin_matmul(lk_device_type device);

typedef struct lk_linear_options {
  size_t size;
  const lk_const_view* linear_bias;
  const lk_dtype* logits_dtype;
  const int64_t* workspace_bytes;
  /* The caller's matmul: both functions, or neither for the built-in one. If `multiply` returns a
   * number other than 0, the call fails with LK_DEVICE_ERROR and that number as its value. */
  void* user_data;
  bool (*supports)(void* user_data, lk_dtype operands, lk_dtype out);
  int32_t (*multiply)(void* user_data, const lk_product* product);
} lk_linear_options;

LOGITKIT_API void lk_linear_options_init(lk_linear_options* options, size_t size);

/* Each is optional. */
typedef struct lk_linear_grads {
  const lk_view* input;
  const lk_view* linear_weight;
  const lk_view* linear_bias;
} lk_linear_grads;

typedef struct lk_token_stats {
  lk_view counted;
  lk_view correct;
  lk_view entropy;
} lk_token_stats;

/* In these four, `linear`, `stats`, `entropy` and the upstream gradients are optional. */
LOGITKIT_API lk_status lk_linear_cross_entropy(lk_context* context, const lk_const_view* input,
                                               const lk_const_view* linear_weight,
                                               const lk_const_view* target, const lk_view* loss,
                                               const lk_cross_entropy_options* options,
                                               const lk_linear_options* linear,
                                               const lk_token_stats* stats);

LOGITKIT_API lk_status lk_linear_cross_entropy_with_grad(
    lk_context* context, const lk_const_view* input, const lk_const_view* linear_weight,
    const lk_const_view* target, const lk_view* loss, const lk_linear_grads* grads,
    const lk_cross_entropy_options* options, const lk_linear_options* linear,
    const lk_number* upstream, const lk_token_stats* stats);

LOGITKIT_API lk_status lk_linear_token_logprobs(lk_context* context, const lk_const_view* input,
                                                const lk_const_view* linear_weight,
                                                const lk_const_view* ids, const lk_view* logprobs,
                                                const lk_view* entropy,
                                                const lk_token_logprobs_options* options,
                                                const lk_linear_options* linear);

LOGITKIT_API lk_status lk_linear_token_logprobs_backward(
    lk_context* context, const lk_const_view* input, const lk_const_view* linear_weight,
    const lk_const_view* ids, const lk_number* logprobs_upstream, const lk_number* entropy_upstream,
    const lk_linear_grads* grads, const lk_token_logprobs_options* options,
    const lk_linear_options* linear);

/* ---- divergence.h ---- */

typedef struct lk_divergence_options {
  size_t size;
  double beta;
  double temperature;
  const lk_const_view* mask;
  lk_reduction reduction;
  const lk_number* normalizer;
  const int64_t* vocab_size;
} lk_divergence_options;

LOGITKIT_API void lk_divergence_options_init(lk_divergence_options* options, size_t size);

LOGITKIT_API lk_status lk_divergence(lk_context* context, const lk_const_view* student,
                                     const lk_const_view* teacher, const lk_view* loss,
                                     const lk_divergence_options* options);

/* `upstream` is optional. */
LOGITKIT_API lk_status lk_divergence_with_grad(lk_context* context, const lk_const_view* student,
                                               const lk_const_view* teacher, const lk_view* loss,
                                               const lk_view* grad,
                                               const lk_divergence_options* options,
                                               const lk_number* upstream);

/* `hidden` and `weight` must be set. */
typedef struct lk_model_head {
  size_t size;
  const lk_const_view* hidden;
  const lk_const_view* weight;
  const lk_const_view* bias;
  double logit_scale;
  const double* softcap;
} lk_model_head;

LOGITKIT_API void lk_model_head_init(lk_model_head* head, size_t size);

/* In these two, `linear`, `upstream` and `entropy` are optional. */
LOGITKIT_API lk_status lk_linear_divergence(lk_context* context, const lk_model_head* student,
                                            const lk_model_head* teacher, const lk_view* loss,
                                            const lk_divergence_options* options,
                                            const lk_linear_options* linear,
                                            const lk_view* entropy);

LOGITKIT_API lk_status lk_linear_divergence_with_grad(
    lk_context* context, const lk_model_head* student, const lk_model_head* teacher,
    const lk_view* loss, const lk_linear_grads* grads, const lk_divergence_options* options,
    const lk_linear_options* linear, const lk_number* upstream, const lk_view* entropy);

/* ---- Ids: check_indices.h, embedding.h, index_select.h, gather.h, index.h, masked_select.h ----
 */

typedef struct lk_check_indices_options {
  size_t size;
  const int64_t* ignore_index;
} lk_check_indices_options;

LOGITKIT_API void lk_check_indices_options_init(lk_check_indices_options* options, size_t size);

LOGITKIT_API lk_status lk_check_indices(lk_context* context, const lk_const_view* ids, int64_t size,
                                        const lk_check_indices_options* options);

typedef struct lk_embedding_options {
  size_t size;
  const int64_t* padding_idx;
} lk_embedding_options;

LOGITKIT_API void lk_embedding_options_init(lk_embedding_options* options, size_t size);

LOGITKIT_API lk_status lk_embedding(lk_context* context, const lk_const_view* input,
                                    const lk_const_view* weight, const lk_view* out,
                                    const lk_embedding_options* options);
LOGITKIT_API lk_status lk_embedding_backward(lk_context* context, const lk_const_view* input,
                                             const lk_const_view* upstream, const lk_view* grad,
                                             const lk_embedding_options* options);

LOGITKIT_API lk_status lk_index_select(lk_context* context, const lk_const_view* input, int32_t dim,
                                       const lk_const_view* index, const lk_view* out);
LOGITKIT_API lk_status lk_index_select_backward(lk_context* context, int32_t dim,
                                                const lk_const_view* index,
                                                const lk_const_view* upstream, const lk_view* grad);

LOGITKIT_API lk_status lk_gather(lk_context* context, const lk_const_view* input, int32_t dim,
                                 const lk_const_view* index, const lk_view* out);
LOGITKIT_API lk_status lk_gather_backward(lk_context* context, int32_t dim,
                                          const lk_const_view* index, const lk_const_view* upstream,
                                          const lk_view* grad);

LOGITKIT_API lk_status lk_index_shape(lk_context* context, const lk_const_view* input,
                                      const lk_const_view* key, lk_dims* shape);
LOGITKIT_API lk_status lk_index(lk_context* context, const lk_const_view* input,
                                const lk_const_view* key, const lk_view* out);
LOGITKIT_API lk_status lk_index_backward(lk_context* context, const lk_const_view* key,
                                         const lk_const_view* upstream, const lk_view* grad);

LOGITKIT_API lk_status lk_masked_select_size(lk_context* context, const lk_const_view* input,
                                             const lk_const_view* mask, int64_t* count);
LOGITKIT_API lk_status lk_masked_select(lk_context* context, const lk_const_view* input,
                                        const lk_const_view* mask, const lk_view* out,
                                        int64_t* count);
LOGITKIT_API lk_status lk_masked_select_backward(lk_context* context, const lk_const_view* mask,
                                                 const lk_const_view* upstream,
                                                 const lk_view* grad);

/* ---- Rows: argmax.h, softmax.h, topk.h ---- */

/* In these three LK_NO_DIM stands for the whole tensor. */
LOGITKIT_API lk_status lk_argmax(lk_context* context, const lk_const_view* input,
                                 const lk_view* indices, int32_t dim);
LOGITKIT_API lk_status lk_argmin(lk_context* context, const lk_const_view* input,
                                 const lk_view* indices, int32_t dim);
LOGITKIT_API lk_status lk_count_nan(lk_context* context, const lk_const_view* input,
                                    const lk_view* counts, int32_t dim);

LOGITKIT_API lk_status lk_max(lk_context* context, const lk_const_view* input,
                              const lk_view* values, const lk_view* indices, int32_t dim);
LOGITKIT_API lk_status lk_min(lk_context* context, const lk_const_view* input,
                              const lk_view* values, const lk_view* indices, int32_t dim);
LOGITKIT_API lk_status lk_topk(lk_context* context, const lk_const_view* input, int64_t k,
                               const lk_view* values, const lk_view* indices, int32_t dim);
LOGITKIT_API lk_status lk_topk_backward(lk_context* context, const lk_const_view* indices,
                                        const lk_const_view* upstream, const lk_view* grad,
                                        int32_t dim);

LOGITKIT_API lk_status lk_softmax(lk_context* context, const lk_const_view* input,
                                  const lk_view* out, int32_t dim);
LOGITKIT_API lk_status lk_log_softmax(lk_context* context, const lk_const_view* input,
                                      const lk_view* out, int32_t dim);
LOGITKIT_API lk_status lk_logsumexp(lk_context* context, const lk_const_view* input,
                                    const lk_view* out, int32_t dim);
LOGITKIT_API lk_status lk_softmax_backward(lk_context* context, const lk_const_view* input,
                                           const lk_const_view* upstream, const lk_view* grad,
                                           int32_t dim);
LOGITKIT_API lk_status lk_log_softmax_backward(lk_context* context, const lk_const_view* input,
                                               const lk_const_view* upstream, const lk_view* grad,
                                               int32_t dim);
LOGITKIT_API lk_status lk_logsumexp_backward(lk_context* context, const lk_const_view* input,
                                             const lk_const_view* upstream, const lk_view* grad,
                                             int32_t dim);

/* ---- Sampling: sample.h ---- */

/* The elements of lk_sample_outputs' `status`. */
typedef int32_t lk_sample_status;
enum {
  LK_SAMPLE_OK = 0,
  LK_SAMPLE_NAN = 1,
  LK_SAMPLE_INFINITY = 2,
  LK_SAMPLE_BAD_SETTING = 3,
  LK_SAMPLE_BAD_ID = 4,
  LK_SAMPLE_ALL_MASKED = 5
};

typedef int32_t lk_on_invalid;
enum { LK_ON_INVALID_RAISE = 0, LK_ON_INVALID_FLAG = 1 };

typedef struct lk_sample_options {
  size_t size;
  const lk_unsigned* seed;
  const lk_unsigned* step;
  lk_on_invalid on_invalid;
  lk_number temperature;
  lk_integer top_k;
  lk_number top_p;
  lk_number min_p;
  const lk_const_view* bias_ids;
  const lk_const_view* bias_values;
  const lk_const_view* allowed;
  const lk_const_view* prompt_ids;
  const lk_const_view* output_ids;
  lk_number repetition_penalty;
  lk_number presence_penalty;
  lk_number frequency_penalty;
  lk_integer no_repeat_ngram_size;
} lk_sample_options;

LOGITKIT_API void lk_sample_options_init(lk_sample_options* options, size_t size);

/* All but `tokens` are optional. */
typedef struct lk_sample_outputs {
  size_t size;
  const lk_view* tokens;
  const lk_view* status;
  const lk_view* logprobs;
  const lk_view* top_ids;
  const lk_view* top_logprobs;
} lk_sample_outputs;

LOGITKIT_API void lk_sample_outputs_init(lk_sample_outputs* outputs, size_t size);

LOGITKIT_API lk_status lk_sample(lk_context* context, const lk_const_view* logits,
                                 const lk_view* tokens, const lk_sample_options* options);
LOGITKIT_API lk_status lk_sample_with_logprobs(lk_context* context, const lk_const_view* logits,
                                               const lk_sample_outputs* outputs,
                                               const lk_sample_options* options);
LOGITKIT_API lk_status lk_sampling_probs(lk_context* context, const lk_const_view* logits,
                                         const lk_view* probs, const lk_sample_options* options);

/* `draft_probs` is optional. */
LOGITKIT_API lk_status lk_verify_draft(lk_context* context, const lk_const_view* logits,
                                       const lk_const_view* draft_ids, const lk_view* tokens,
                                       const lk_view* counts, const lk_sample_options* options,
                                       const lk_const_view* draft_probs);

typedef struct lk_token_bias {
  int64_t id;
  float bias;
} lk_token_bias;

/* One row's settings, in host memory. A list is absent if its pointer is NULL. */
typedef struct lk_sample_request {
  size_t size;
  const uint64_t* seed;
  const uint64_t* step;
  double temperature;
  int64_t top_k;
  double top_p;
  double min_p;
  const lk_token_bias* logit_bias;
  size_t logit_bias_count;
  const int32_t* allowed;
  size_t allowed_count;
  const int64_t* prompt_ids;
  size_t prompt_ids_count;
  const int64_t* output_ids;
  size_t output_ids_count;
  double repetition_penalty;
  double presence_penalty;
  double frequency_penalty;
  int64_t no_repeat_ngram_size;
} lk_sample_request;

LOGITKIT_API void lk_sample_request_init(lk_sample_request* request, size_t size);

/* `requests` is an array with one for each row. */
LOGITKIT_API lk_status lk_sample_requests(lk_context* context, const lk_const_view* logits,
                                          const lk_sample_request* requests, size_t count,
                                          const lk_sample_outputs* outputs,
                                          lk_on_invalid on_invalid);

/* Counts its own steps. It keeps the data pointers of the tensors in its options. */
typedef struct lk_sampler lk_sampler;

/* Sets `*sampler` to NULL if it fails. */
LOGITKIT_API lk_status lk_sampler_create(lk_sampler** sampler, const lk_sample_options* options);
/* Does nothing for NULL. */
LOGITKIT_API void lk_sampler_destroy(lk_sampler* sampler);

/* Replaces all options but the step. */
LOGITKIT_API lk_status lk_sampler_set_options(lk_sampler* sampler,
                                              const lk_sample_options* options);
LOGITKIT_API lk_status lk_sampler_step(const lk_sampler* sampler, uint64_t* step);
LOGITKIT_API lk_status lk_sampler_sample(lk_sampler* sampler, lk_context* context,
                                         const lk_const_view* logits, const lk_view* tokens);
LOGITKIT_API lk_status lk_sampler_sample_with_logprobs(lk_sampler* sampler, lk_context* context,
                                                       const lk_const_view* logits,
                                                       const lk_sample_outputs* outputs);

/* ---- Checking a port: compare.h ---- */

typedef int32_t lk_compare_rule;
enum { LK_COMPARE_CLOSE = 0, LK_COMPARE_CANN = 1 };

typedef struct lk_compare_options {
  size_t size;
  lk_compare_rule rule;
  bool equal_nan;
  const double* atol;
  const double* rtol;
} lk_compare_options;

LOGITKIT_API void lk_compare_options_init(lk_compare_options* options, size_t size);

/* Only its first `size` bytes are written. Its init function leaves `passed` false. */
typedef struct lk_comparison {
  size_t size;
  bool passed;
  double mere;
  double mare;
  double max_abs;
  lk_dims worst_index;
  int64_t count;
  int64_t mismatch_count;
  int64_t nan_count;
  int64_t inf_count;
  int64_t golden_nan_count;
  int64_t golden_inf_count;
} lk_comparison;

LOGITKIT_API void lk_comparison_init(lk_comparison* comparison, size_t size);

/* Tensors that differ are no error: see `comparison->passed`. */
LOGITKIT_API lk_status lk_compare(lk_context* context, const lk_const_view* actual,
                                  const lk_const_view* golden, lk_comparison* comparison,
                                  const lk_compare_options* options);

/* NOLINTEND(readability-identifier-naming) */

#ifdef __cplusplus
}
#endif

#endif /* LOGITKIT_C_API_H_ */
