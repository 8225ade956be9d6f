// The whole C++ interface.
#pragma once

#include "logitkit/check_indices.h"
#include "logitkit/context.h"
#include "logitkit/cross_entropy.h"
#include "logitkit/error.h"
#include "logitkit/tensor.h"
