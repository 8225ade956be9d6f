/* <logitkit/llama.h> in llama.cpp's own sampler chains. `make test-llama` builds it as C and as
 * C++. */
#include <gguf.h>
#include <logitkit/llama.h>

#define EXPECT(condition) expect(condition, #condition, __LINE__)

enum { kVocabulary = 26, kSteps = 60 };

static int failures = 0;

static void expect(bool holds, const char* text, int line) {
  if (holds) return;
  ++failures;
  fprintf(stderr, "line %d: %s\n", line, text);
}

static void fill(float* logits, int step) {
  for (int id = 0; id < kVocabulary; ++id) logits[id] = 3 * sinf((float)((id + 1) * (step + 7)));
}

/* What llama_sampler_sample does with a model's logits. `left` gets those that the chain leaves. */
static llama_token next(struct llama_sampler* chain, const float* logits, float* left) {
  llama_token_data candidates[kVocabulary];
  for (int id = 0; id < kVocabulary; ++id) {
    const llama_token_data candidate = {id, logits[id], 0};
    candidates[id] = candidate;
  }
  llama_token_data_array list = {candidates, kVocabulary, -1, false};
  llama_sampler_apply(chain, &list);
  EXPECT(list.selected >= 0 && (size_t)list.selected < list.size);
  for (int id = 0; id < kVocabulary && left != NULL; ++id) left[id] = -INFINITY;
  for (size_t i = 0; i < list.size && left != NULL; ++i) left[list.data[i].id] = list.data[i].logit;
  llama_sampler_accept(chain, list.data[list.selected].id);
  return list.data[list.selected].id;
}

static const lk_unsigned kSeed = {5, NULL};
static const lk_device kCpu = {LK_CPU, 0};

/* Its bias is on the last token, which a filter in front mostly cuts. */
static lk_sample_options settings(void) {
  static const int64_t one = 1;
  static const int32_t id = kVocabulary - 1;
  static const float bias = 2;
  static const lk_const_view ids = {&id, LK_INT32, 1, &one, NULL, {LK_CPU, 0}};
  static const lk_const_view biases = {&bias, LK_FLOAT32, 1, &one, NULL, {LK_CPU, 0}};
  lk_sample_options options;
  lk_sample_options_init(&options, sizeof options);
  options.seed = &kSeed;
  options.temperature.value = 1.5;
  options.top_p.value = 0.9;
  options.frequency_penalty.value = 0.3;
  options.bias_ids = &ids;
  options.bias_values = &biases;
  return options;
}

static struct llama_sampler* chain_behind(struct llama_sampler* first) {
  struct llama_sampler* const chain =
      llama_sampler_chain_init(llama_sampler_chain_default_params());
  const lk_sample_options options = settings();
  if (first != NULL) llama_sampler_chain_add(chain, first);
  llama_sampler_chain_add(chain, lk_llama_sampler(&options));
  return chain;
}

static const lk_llama_status* status_of(struct llama_sampler* chain) {
  return lk_llama_sampler_status(llama_sampler_chain_get(chain, llama_sampler_chain_n(chain) - 1));
}

/* Writes the chain's text, and holds each token to lk_sample's on what `first` left. */
static void expect_lk_sample_behind(struct llama_sampler* first, llama_token* text) {
  struct llama_sampler* const chain = chain_behind(first);
  lk_context* context = NULL;
  EXPECT(lk_context_create(&context, NULL) == LK_OK);
  for (int64_t step = 0; step < kSteps; ++step) {
    float logits[kVocabulary];
    float left[kVocabulary];
    fill(logits, (int)step);
    text[step] = next(chain, logits, left);

    const int64_t width = kVocabulary;
    int64_t token = -1;
    const lk_const_view row = {left, LK_FLOAT32, 1, &width, NULL, kCpu};
    const lk_const_view before = {text, LK_INT32, 1, &step, NULL, kCpu};
    const lk_view out = {&token, LK_INT64, 0, NULL, NULL, kCpu};
    const lk_unsigned at = {(uint64_t)step, NULL};
    lk_sample_options options = settings();
    options.step = &at;
    options.output_ids = &before;
    EXPECT(lk_sample(context, &row, &out, &options) == LK_OK && token == text[step]);
  }
  EXPECT(status_of(chain)->code == LK_OK);
  lk_context_destroy(context);
  llama_sampler_free(chain);
}

/* A model that has only a vocabulary: the letters a to z. */
static struct llama_model* letters(const char* path) {
  char names[kVocabulary][2] = {{0}};
  const char* tokens[kVocabulary];
  for (int id = 0; id < kVocabulary; ++id) {
    names[id][0] = (char)('a' + id);
    tokens[id] = names[id];
  }
  struct gguf_context* const file = gguf_init_empty();
  gguf_set_val_str(file, "general.architecture", "llama");
  gguf_set_val_str(file, "tokenizer.ggml.model", "rwkv");
  gguf_set_arr_str(file, "tokenizer.ggml.tokens", tokens, kVocabulary);
  EXPECT(gguf_write_to_file(file, path, false));
  gguf_free(file);
  struct llama_model_params only_vocabulary = llama_model_default_params();
  only_vocabulary.vocab_only = true;
  return llama_model_load_from_file(path, only_vocabulary);
}

static void test_behind_a_grammar(const char* path) {
  struct llama_model* const model = letters(path);
  EXPECT(model != NULL);
  if (model == NULL) return;
  llama_token text[kSteps];
  expect_lk_sample_behind(
      llama_sampler_init_grammar(llama_model_get_vocab(model), "root ::= ([a-e] [x-z])+", "root"),
      text);
  for (int i = 0; i < kSteps; ++i) EXPECT(i % 2 == 0 ? text[i] < 5 : text[i] >= 23);

  /* The grammar throws if a failed draw selects a token that it has banned. */
  struct llama_sampler* const chain = chain_behind(
      llama_sampler_init_grammar(llama_model_get_vocab(model), "root ::= [x-z]+", "root"));
  float logits[kVocabulary];
  fill(logits, 0);
  logits[24] = NAN;
  EXPECT(next(chain, logits, NULL) == 23 && status_of(chain)->row == LK_SAMPLE_NAN);
  llama_sampler_free(chain);
  llama_model_free(model);
}

static void test_clone_and_reset(void) {
  struct llama_sampler* const chain = chain_behind(llama_sampler_init_top_k(9));
  struct llama_sampler* copy = NULL;
  llama_token text[kSteps];
  float logits[kVocabulary];
  fill(logits, 0);
  for (int i = 0; i < kSteps; ++i) {
    if (i == kSteps / 2) copy = llama_sampler_clone(chain);
    text[i] = next(chain, logits, NULL);
  }
  llama_sampler_free(chain);
  for (int i = kSteps / 2; i < kSteps; ++i) EXPECT(next(copy, logits, NULL) == text[i]);
  llama_sampler_reset(copy);
  for (int i = 0; i < kSteps; ++i) EXPECT(next(copy, logits, NULL) == text[i]);
  llama_sampler_free(copy);
}

static void test_nan_shows_in_the_status(void) {
  struct llama_sampler* const chain = chain_behind(NULL);
  const lk_llama_status* const status = status_of(chain);
  float logits[kVocabulary];
  fill(logits, 0);
  next(chain, logits, NULL);
  logits[7] = NAN;
  next(chain, logits, NULL);
  logits[7] = 0;
  next(chain, logits, NULL);
  EXPECT(status->code == LK_VALUE_ERROR && status->row == LK_SAMPLE_NAN);
  EXPECT(strstr(status->message, "logits[7] is NaN (at step 1)") != NULL);
  llama_sampler_reset(chain);
  EXPECT(status->code == LK_OK);
  EXPECT(lk_llama_sampler_status(chain) == NULL);
  llama_sampler_free(chain);
}

static void log_errors(enum ggml_log_level level, const char* text, void* unused) {
  (void)unused;
  if (level == GGML_LOG_LEVEL_ERROR) fputs(text, stderr);
}

/* The argument is a path at which it may write a file. */
int main(int argc, char** argv) {
  if (argc != 2) return 2;
  llama_log_set(log_errors, NULL);
  llama_token text[kSteps];
  expect_lk_sample_behind(NULL, text);
  expect_lk_sample_behind(llama_sampler_init_top_k(4), text); /* It sorts and cuts. */
  expect_lk_sample_behind(llama_sampler_init_min_p(0.3F, 1), text);
  test_behind_a_grammar(argv[1]);
  test_clone_and_reset();
  test_nan_shows_in_the_status();
  return failures == 0 ? 0 : 1;
}
