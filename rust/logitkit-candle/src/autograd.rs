//! Puts a result into candle's graph.
//!
//! A custom op of candle's has one output and at most three inputs, and our calls have more of
//! each. So the library is called first. The custom op then only hands over the finished storage,
//! and its inputs are just the tensors that can have a gradient.

use std::sync::Mutex;

use candle_core::op::BackpropOp;
use candle_core::{CpuStorage, CudaStorage, MetalStorage, Storage};
use candle_core::{CustomOp1, CustomOp2, CustomOp3, DType, Layout, Result, Shape, Tensor};

/// A result that is not a tensor yet.
pub(crate) struct Computed {
    pub storage: Storage,
    pub shape: Shape,
}

/// The gradient of each input. candle panics if one is missing for an input that it tracks.
pub(crate) type Gradients = [Option<Tensor>; 3];

impl Computed {
    /// A tensor through which no gradient flows.
    pub fn constant(self) -> Tensor {
        Tensor::from_storage(self.storage, self.shape, BackpropOp::none(), false)
    }

    /// Turns the library's int64 indices into candle's U32.
    pub fn indices(self) -> Result<Tensor> {
        let wide = self.constant();
        match wide.elem_count() {
            // A GPU cannot convert an empty tensor.
            0 => Tensor::zeros(wide.shape(), DType::U32, wide.device()),
            _ => wide.to_dtype(DType::U32),
        }
    }

    /// A function of one input. `backward(input, upstream)` returns that input's gradient.
    pub fn function_of(
        self,
        op: &'static str,
        input: &Tensor,
        backward: impl Fn(&Tensor, &Tensor) -> Result<Tensor> + Send + Sync + 'static,
    ) -> Result<Tensor> {
        self.function_of_all(op, &[input], move |inputs, upstream| {
            Ok([Some(backward(inputs[0], upstream)?), None, None])
        })
    }

    /// A function of one to three inputs, which `backward` receives in the same order.
    pub fn function_of_all(
        self,
        op: &'static str,
        inputs: &[&Tensor],
        backward: impl Fn(&[&Tensor], &Tensor) -> Result<Gradients> + Send + Sync + 'static,
    ) -> Result<Tensor> {
        if !inputs.iter().any(|input| input.track_op()) {
            return Ok(self.constant());
        }
        let node = Node {
            op,
            result: Mutex::new(Some((self.storage, self.shape))),
            backward: Box::new(backward),
        };
        match *inputs {
            [first] => first.apply_op1(node),
            [first, second] => first.apply_op2(second, node),
            [first, second, third] => first.apply_op3(second, third, node),
            _ => unreachable!("{op} has {} inputs", inputs.len()),
        }
    }
}

type Backward = dyn Fn(&[&Tensor], &Tensor) -> Result<Gradients> + Send + Sync;

struct Node {
    op: &'static str,
    /// candle takes it when the op is applied.
    result: Mutex<Option<(Storage, Shape)>>,
    backward: Box<Backward>,
}

/// The forward methods of a custom op. Each `$input` is an unused pattern for one input.
macro_rules! hand_over {
    ($($input:tt),*) => {
        fn name(&self) -> &'static str {
            self.op
        }
        hand_over!(cpu_fwd: Cpu(CpuStorage) $($input)*);
        hand_over!(cuda_fwd: Cuda(CudaStorage) $($input)*);
        hand_over!(metal_fwd: Metal(MetalStorage) $($input)*);
    };
    ($method:ident: $variant:ident($storage:ty) $($input:tt)*) => {
        fn $method(&self, $($input: &$storage, _: &Layout),*) -> Result<($storage, Shape)> {
            match self.result.lock().ok().and_then(|mut result| result.take()) {
                Some((Storage::$variant(storage), shape)) => Ok((storage, shape)),
                _ => unreachable!("{} is applied once, on its result's device", self.op),
            }
        }
    };
}

impl CustomOp1 for Node {
    hand_over!(_);

    fn bwd(&self, a: &Tensor, _: &Tensor, upstream: &Tensor) -> Result<Option<Tensor>> {
        (self.backward)(&[a], upstream).map(|[a, _, _]| a)
    }
}

impl CustomOp2 for Node {
    hand_over!(_, _);

    fn bwd(
        &self,
        a: &Tensor,
        b: &Tensor,
        _: &Tensor,
        upstream: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>)> {
        (self.backward)(&[a, b], upstream).map(|[a, b, _]| (a, b))
    }
}

impl CustomOp3 for Node {
    hand_over!(_, _, _);

    fn bwd(
        &self,
        a: &Tensor,
        b: &Tensor,
        c: &Tensor,
        _: &Tensor,
        upstream: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>, Option<Tensor>)> {
        (self.backward)(&[a, b, c], upstream).map(Into::into)
    }
}
