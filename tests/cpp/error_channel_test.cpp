// How an error leaves a kernel: at once, deferred, and from a captured graph.
#include <cmath>

#include "support/backend.h"

#if LOGITKIT_WITH_CUDA
#include "support/graph.h"
#endif

namespace logitkit::test {
namespace {

using ::testing::HasSubstr;

class ErrorChannel : public BackendTest {
 protected:
  std::string deferred_message() {
    return message_of<IndexError>([&] { context().check(); });
  }
};
LK_ON_EVERY_BACKEND(ErrorChannel, check_indices);

TEST_P(ErrorChannel, ADeferredErrorHasTheImmediateOnesText) {
  const Tensor bad = ids({0, 9, -3}, {3});
  const std::string immediate = message_of<IndexError>([&] { check_indices(context(), bad, 2); });
  EXPECT_NO_THROW(context().check());
  context().set_deferred_checks(true);
  check_indices(context(), bad, 2);
  EXPECT_EQ(deferred_message(), immediate);
  EXPECT_NO_THROW(context().check());
}

TEST_P(ErrorChannel, TheFirstFaultyCallIsKeptUntilItIsRead) {
  const Tensor late = ids({0, 0, 5}, {3});
  const Tensor early = ids({6}, {1});
  context().set_deferred_checks(true);
  check_indices(context(), late, 2);
  check_indices(context(), early, 2);
  EXPECT_THAT(deferred_message(), HasSubstr("ids[2] is 5,"));
  check_indices(context(), early, 2);
  EXPECT_THAT(deferred_message(), HasSubstr("ids[0] is 6,"));
}

TEST_P(ErrorChannel, ACallThatWaitsSeesOnlyItsOwnError) {
  const Tensor five = ids({5}, {1});
  context().set_deferred_checks(true);
  check_indices(context(), five, 2);
  context().set_deferred_checks(false);
  EXPECT_NO_THROW(check_indices(context(), five, 6));
  EXPECT_THAT(message_of<IndexError>([&] { check_indices(context(), five, 3); }),
              HasSubstr("[0, 3)"));
  EXPECT_THAT(deferred_message(), HasSubstr("[0, 2)"));
}

#if LOGITKIT_WITH_CUDA
TEST_P(ErrorChannel, ACapturedCallIsDeferredAndChecksEachReplay) {
  if (!on_cuda()) GTEST_SKIP() << "only CUDA has graphs";
  const Tensor logits = floats(std::vector<double>(10000), {2, 5000});
  Tensor target = ids({0, 1}, {2});
  Tensor loss = empty({});
  Tensor grad = empty({2, 5000});
  // The context has no workspace yet, so it also has to allocate during the capture.
  const Graph graph(context(), [&] {
    cross_entropy_with_grad(context(), logits, target, loss, grad);
    EXPECT_THAT(message_of<ValueError>([&] { context().check(); }), HasSubstr("capturing"));
  });
  graph.replay();
  EXPECT_NO_THROW(context().check());
  EXPECT_TRUE(all_close(loss.values(), {std::log(5000)}));

  target.set_integers({0, 5000});
  graph.replay();
  EXPECT_THAT(deferred_message(), HasSubstr("target[1] is 5000,"));
  EXPECT_TRUE(all_close(loss.values(), {kNaN}));

  // A larger call outgrows the workspace that the graph points into.
  cross_entropy(context(), floats(std::vector<double>(60000), {30000, 2}),
                ids(std::vector<int64_t>(30000), {30000}), loss);
  target.set_integers({1, -100});
  graph.replay();
  EXPECT_NO_THROW(context().check());
  EXPECT_TRUE(all_close(loss.values(), {std::log(5000)}));
}
#endif

}  // namespace
}  // namespace logitkit::test
