/* A user's C program. */
#include <logitkit/c_api.h>
#include <math.h>
#include <stdio.h>

int main(void) {
  float logits[12];
  for (int i = 0; i < 12; ++i) logits[i] = sinf((float)i);
  const int64_t labels[] = {2, -1, 1};
  const int64_t shape[] = {3, 4};
  float loss = 0;
  const lk_const_view input = {.data = logits, .dtype = LK_FLOAT32, .rank = 2, .shape = shape};
  const lk_const_view target = {.data = labels, .dtype = LK_INT64, .rank = 1, .shape = shape};
  const lk_view output = {.data = &loss, .dtype = LK_FLOAT32};

  lk_cross_entropy_options options;
  lk_cross_entropy_options_init(&options, sizeof options);
  options.ignore_index = -1;

  lk_context* cpu = NULL;
  lk_status status = lk_context_create(&cpu, NULL);
  if (status == LK_OK) status = lk_cross_entropy(cpu, &input, &target, &output, &options);
  lk_context_destroy(cpu);
  if (status != LK_OK) {
    fprintf(stderr, "%s\n", lk_last_error()->message);
    return 1;
  }
  printf("loss %.5f\n", loss);
  return 0;
}
