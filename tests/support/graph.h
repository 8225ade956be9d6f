// Captures a context's calls in a CUDA graph. Only for builds with CUDA or its stand-in.
#pragma once

#include "backends/cuda/status.h"
#include "logitkit/context.h"

namespace logitkit::test {

class Graph {
 public:
  // Moves `context` to a stream of its own and records `calls`, which must not touch test tensors'
  // contents: that would wait.
  template <class Calls>
  Graph(Context& context, const Calls& calls) : context_(context) {
    cuda::check_status(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking), "make a stream");
    context.set_stream(stream_);
    cuda::check_status(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeGlobal), "capture");
    calls();
    cuda::check_status(cudaStreamEndCapture(stream_, &graph_), "end the capture");
    cuda::check_status(cudaGraphInstantiate(&executable_, graph_, 0), "instantiate the graph");
  }
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;

  ~Graph() {
    cudaStreamSynchronize(stream_);
    context_.set_stream(nullptr);
    cudaGraphExecDestroy(executable_);
    cudaGraphDestroy(graph_);
    cudaStreamDestroy(stream_);
  }

  void replay() const { cuda::check_status(cudaGraphLaunch(executable_, stream_), "replay"); }

 private:
  Context& context_;
  cudaStream_t stream_ = nullptr;
  cudaGraph_t graph_ = nullptr;
  cudaGraphExec_t executable_ = nullptr;
};

}  // namespace logitkit::test
