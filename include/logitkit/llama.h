/* logitkit's sampler as the last link of a llama.cpp sampler chain, for C and C++:
 *
 *   llama_sampler_chain_add(chain, lk_llama_sampler(&options));
 *
 * It is all in this header, because llama.cpp's llama_sampler_i grows from build to build. Link
 * both libraries.
 *
 * It draws among the candidates that the earlier links have left, and the token does not depend on
 * their order. It is the one that lk_sample draws from the whole row with every other logit at
 * -inf. Each draw takes the next step, from options->step or 0. The accepted tokens are the
 * output_ids. */
#ifndef LOGITKIT_LLAMA_H_
#define LOGITKIT_LLAMA_H_

#include <llama.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "logitkit/c_api.h"

/* The first failure since the sampler was made or reset. llama.cpp aborts if no candidate is
 * selected, so a draw that fails selects the first that is not -inf. Read the status after each
 * draw. */
typedef struct lk_llama_status {
  lk_status code;       /* LK_OK if nothing has failed. */
  lk_sample_status row; /* What was wrong with the logits, if anything: LK_SAMPLE_NAN, say. */
  char message[400];
} lk_llama_status;

/* ---- The next part is no part of the interface. ---- */

typedef struct lk_llama_state {
  lk_sample_options options;
  lk_unsigned seed;
  uint64_t first_step;
  lk_context* context;
  lk_sampler* sampler;
  llama_token* accepted;
  size_t num_accepted;
  size_t accepted_room;
  float* row; /* A logit for each id below `width`. */
  size_t width;
  lk_llama_status status;
} lk_llama_state;

static inline struct llama_sampler* lk_llama_sampler(const lk_sample_options* options);

static inline lk_llama_state* lk_llama_state_of(const struct llama_sampler* sampler) {
  return (lk_llama_state*)sampler->ctx;
}

static inline bool lk_llama_fail(lk_llama_state* state, lk_status code, const char* message) {
  if (state->status.code == LK_OK) {
    state->status.code = code;
    snprintf(state->status.message, sizeof state->status.message, "%s", message);
  }
  return false;
}

/* Starts counting steps at `step`. */
static inline lk_status lk_llama_restart(lk_llama_state* state, uint64_t step) {
  const lk_unsigned first = {step, NULL};
  lk_sample_options options = state->options;
  lk_sampler* sampler = NULL;
  options.step = &first;
  const lk_status code = lk_sampler_create(&sampler, &options);
  if (code != LK_OK) return code;
  lk_sampler_destroy(state->sampler);
  state->sampler = sampler;
  return LK_OK;
}

/* Makes the row at least `width` long. The new logits are -inf. */
static inline bool lk_llama_widen(lk_llama_state* state, size_t width) {
  if (width <= state->width) return true;
  float* const row = (float*)realloc(state->row, width * sizeof(float));
  if (row == NULL)
    return lk_llama_fail(state, LK_OUT_OF_MEMORY, "lk_llama_sampler: out of memory.");
  for (; state->width < width; ++state->width) row[state->width] = -INFINITY;
  state->row = row;
  return true;
}

/* Writes each candidate's logit at its id, and -inf at the other ids. */
static inline bool lk_llama_scatter(lk_llama_state* state, const llama_token_data* candidates,
                                    size_t count) {
  if (!lk_llama_widen(state, count > 0 ? count : 1)) return false;
  size_t in_order = 0;
  for (; in_order < count && candidates[in_order].id == (llama_token)in_order; ++in_order) {
    state->row[in_order] = candidates[in_order].logit;
  }
  for (size_t id = in_order; id < state->width; ++id) state->row[id] = -INFINITY;
  for (size_t i = in_order; i < count; ++i) {
    const llama_token id = candidates[i].id;
    if (id < 0) {
      return lk_llama_fail(state, LK_INDEX_ERROR,
                           "lk_llama_sampler: a candidate's id is negative.");
    }
    if (!lk_llama_widen(state, (size_t)id + 1)) return false;
    state->row[id] = candidates[i].logit;
  }
  return true;
}

static inline lk_status lk_llama_draw(lk_llama_state* state, int64_t* token,
                                      lk_sample_status* row) {
  const lk_device cpu = {LK_CPU, 0};
  const int64_t width = (int64_t)state->width;
  const int64_t num_accepted = (int64_t)state->num_accepted;
  const lk_const_view logits = {state->row, LK_FLOAT32, 1, &width, NULL, cpu};
  const lk_const_view accepted = {state->accepted, LK_INT32, 1, &num_accepted, NULL, cpu};
  const lk_view token_view = {token, LK_INT64, 0, NULL, NULL, cpu};
  const lk_view status_view = {row, LK_INT32, 0, NULL, NULL, cpu};
  lk_sample_options options = state->options;
  lk_sample_outputs outputs;
  options.output_ids = &accepted;
  lk_sample_outputs_init(&outputs, sizeof outputs);
  outputs.tokens = &token_view;
  outputs.status = &status_view;
  const lk_status code = lk_sampler_set_options(state->sampler, &options);
  if (code != LK_OK) return code;
  return lk_sampler_sample_with_logprobs(state->sampler, state->context, &logits, &outputs);
}

/* What a failed draw selects. A grammar throws if the chain accepts a token that it has banned. */
static inline int64_t lk_llama_first_unbanned(const llama_token_data_array* list) {
  for (size_t i = 0; i < list->size; ++i) {
    if (list->data[i].logit != -INFINITY) return (int64_t)i;
  }
  return list->size > 0 ? 0 : -1;
}

static inline void lk_llama_apply(struct llama_sampler* sampler, llama_token_data_array* list) {
  const int64_t largest_vocabulary = ((int64_t)1 << 24) - 1;
  lk_llama_state* const state = lk_llama_state_of(sampler);
  int64_t token = 0;
  lk_sample_status row = LK_SAMPLE_OK;
  list->selected = lk_llama_first_unbanned(list);
  if (!lk_llama_scatter(state, list->data, list->size)) return;
  for (lk_status code; (code = lk_llama_draw(state, &token, &row)) != LK_OK;) {
    /* The chain does not tell the vocabulary's size, so an id of the bias or of the output may lie
     * past every candidate so far. The row then grows to hold it. */
    const lk_error* const error = lk_last_error();
    const int64_t id = code == LK_INDEX_ERROR ? error->value.integer : -1;
    if (id < (int64_t)state->width || id >= largest_vocabulary) {
      if (state->status.code == LK_OK) state->status.row = row;
      lk_llama_fail(state, code, error->message);
      return;
    }
    if (!lk_llama_widen(state, (size_t)id + 1)) return;
  }
  if ((size_t)token < list->size && list->data[token].id == token) {
    list->selected = token;
  } else {
    while (list->data[list->selected].id != token) ++list->selected;
  }
}

static inline void lk_llama_accept(struct llama_sampler* sampler, llama_token token) {
  lk_llama_state* const state = lk_llama_state_of(sampler);
  if (state->num_accepted == state->accepted_room) {
    const size_t room = 2 * state->accepted_room + 64;
    llama_token* const tokens = (llama_token*)realloc(state->accepted, room * sizeof token);
    if (tokens == NULL) {
      lk_llama_fail(state, LK_OUT_OF_MEMORY, "lk_llama_sampler: out of memory.");
      return;
    }
    state->accepted = tokens;
    state->accepted_room = room;
  }
  state->accepted[state->num_accepted++] = token;
}

static inline void lk_llama_reset(struct llama_sampler* sampler) {
  lk_llama_state* const state = lk_llama_state_of(sampler);
  state->num_accepted = 0;
  memset(&state->status, 0, sizeof state->status);
  const lk_status code = lk_llama_restart(state, state->first_step);
  if (code != LK_OK) lk_llama_fail(state, code, lk_last_error()->message);
}

static inline struct llama_sampler* lk_llama_clone(const struct llama_sampler* sampler) {
  const lk_llama_state* const from = lk_llama_state_of(sampler);
  struct llama_sampler* const copy = lk_llama_sampler(&from->options);
  if (copy == NULL) return NULL;
  lk_llama_state* const to = lk_llama_state_of(copy);
  uint64_t step = 0;
  to->first_step = from->first_step;
  to->status = from->status;
  for (size_t i = 0; i < from->num_accepted; ++i) lk_llama_accept(copy, from->accepted[i]);
  lk_status code = lk_sampler_step(from->sampler, &step);
  if (code == LK_OK) code = lk_llama_restart(to, step);
  if (code != LK_OK) lk_llama_fail(to, code, lk_last_error()->message);
  return copy;
}

static inline void lk_llama_destroy(lk_llama_state* state) {
  lk_sampler_destroy(state->sampler);
  lk_context_destroy(state->context);
  free(state->accepted);
  free(state->row);
  free(state);
}

static inline void lk_llama_free(struct llama_sampler* sampler) {
  lk_llama_destroy(lk_llama_state_of(sampler));
}

static inline const char* lk_llama_name(const struct llama_sampler* sampler) {
  (void)sampler;
  return "logitkit";
}

/* ---- The interface ---- */

/* `options` is copied, with its seed and step, and may be NULL. The lk_const_views that it points
 * to must outlive the sampler and its clones. Its output_ids and on_invalid are not used. Returns
 * NULL if memory runs out, or if an option is malformed, which lk_last_error then names. A setting
 * that is out of range shows in the status of the first draw. Without a seed, a clone draws other
 * tokens than its original. */
static inline struct llama_sampler* lk_llama_sampler(const lk_sample_options* options) {
#if defined(__GNUC__)
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored \
    "-Wmissing-field-initializers" /* llama.cpp's later fields are NULL. */
#endif
  static struct llama_sampler_i functions = {lk_llama_name,  lk_llama_accept, lk_llama_apply,
                                             lk_llama_reset, lk_llama_clone,  lk_llama_free};
#if defined(__GNUC__)
#pragma GCC diagnostic pop
#endif
  lk_llama_state* const state = (lk_llama_state*)calloc(1, sizeof(lk_llama_state));
  if (state == NULL) return NULL;
  lk_sample_options_init(&state->options, sizeof state->options);
  if (options != NULL) state->options = *options;
  if (state->options.seed != NULL) {
    state->seed = *state->options.seed;
    state->options.seed = &state->seed;
  }
  if (state->options.step != NULL) state->first_step = state->options.step->value;
  state->options.step = NULL;
  state->options.output_ids = NULL;
  state->options.on_invalid = LK_ON_INVALID_RAISE;

  lk_context_options one_thread; /* llama.cpp's own threads may be spinning on the other cores. */
  lk_context_options_init(&one_thread, sizeof one_thread);
  one_thread.num_threads = 1;
  if (lk_context_create(&state->context, &one_thread) != LK_OK ||
      lk_llama_restart(state, state->first_step) != LK_OK) {
    lk_llama_destroy(state);
    return NULL;
  }
  const lk_const_view* const allowed = state->options.allowed;
  if (allowed != NULL && allowed->dtype == LK_BOOL && allowed->rank > 0) {
    lk_llama_widen(state, (size_t)allowed->shape[allowed->rank - 1]);
  }
  return llama_sampler_init(&functions, state);
}

/* `sampler` is one that lk_llama_sampler made, or a clone of one. For any other it returns NULL. */
static inline const lk_llama_status* lk_llama_sampler_status(const struct llama_sampler* sampler) {
  if (strcmp(llama_sampler_name(sampler), lk_llama_name(sampler)) != 0) return NULL;
  return &lk_llama_state_of(sampler)->status;
}

#endif /* LOGITKIT_LLAMA_H_ */
