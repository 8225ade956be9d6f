#include "stress/recipes/recipes.h"

namespace logitkit::test {

const std::vector<COperator>& c_operators() {
  static const std::vector<COperator> operators = [] {
    std::vector<COperator> all;
    for (const auto family :
         {loss_recipes, id_recipes, row_recipes, sample_recipes, context_recipes}) {
      for (const COperator& op : family()) all.push_back(op);
    }
    return all;
  }();
  return operators;
}

}  // namespace logitkit::test
