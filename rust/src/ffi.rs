//! The part of include/logitkit/c_api.h that the two crates use. The test
//! tests/python/test_rust_ffi.py holds every constant, struct and function here to that header.
//!
//! Pointers are declared as references wherever possible, so that the compiler checks their
//! lifetimes. It cannot check that a view stays within its slice and has the slice's dtype, which
//! every `unsafe` call relies on. Only each crate's tensor.rs makes views, and it ensures both.

use std::ffi::{c_char, c_void};
use std::marker::PhantomData;
use std::mem::{size_of, MaybeUninit};

pub const MAX_RANK: usize = 8;
pub const NO_DIM: i32 = i32::MIN;
pub const TO_ALLOCATE: i32 = -1000;

pub const OK: i32 = 0;
pub const INDEX_ERROR: i32 = 1;
pub const TYPE_ERROR: i32 = 2;
pub const VALUE_ERROR: i32 = 3;
pub const DEVICE_ERROR: i32 = 4;
pub const OUT_OF_MEMORY: i32 = 5;

pub const INTEGER: i32 = 1;
pub const UNSIGNED: i32 = 2;
pub const NUMBER: i32 = 3;
pub const TEXT: i32 = 4;

pub const BOOL: i32 = 0;
pub const INT8: i32 = 1;
pub const UINT8: i32 = 2;
pub const INT16: i32 = 3;
pub const UINT16: i32 = 4;
pub const INT32: i32 = 5;
pub const UINT32: i32 = 6;
pub const INT64: i32 = 7;
pub const UINT64: i32 = 8;
pub const FLOAT16: i32 = 9;
pub const BFLOAT16: i32 = 10;
pub const FLOAT32: i32 = 11;
pub const FLOAT64: i32 = 12;
pub const FLOAT8: i32 = 15;

pub const CPU: i32 = 0;
pub const CUDA: i32 = 1;
pub const METAL: i32 = 2;

pub const REDUCTION_NONE: i32 = 0;
pub const REDUCTION_MEAN: i32 = 1;
pub const REDUCTION_SUM: i32 = 2;

pub const SAMPLE_OK: i32 = 0;
pub const SAMPLE_NAN: i32 = 1;
pub const SAMPLE_INFINITY: i32 = 2;
pub const SAMPLE_BAD_SETTING: i32 = 3;
pub const SAMPLE_BAD_ID: i32 = 4;
pub const SAMPLE_ALL_MASKED: i32 = 5;

pub const ON_INVALID_RAISE: i32 = 0;
pub const ON_INVALID_FLAG: i32 = 1;

pub const COMPARE_CLOSE: i32 = 0;
pub const COMPARE_CANN: i32 = 1;

pub type Status = i32;
pub type Context = *mut c_void;
pub type Sampler = *mut c_void;

pub type Task = unsafe extern "C" fn(*mut c_void, i32);
pub type ParallelFor = unsafe extern "C" fn(*mut c_void, i32, Task, *mut c_void);
pub type Supports = unsafe extern "C" fn(*mut c_void, i32, i32) -> bool;
pub type Multiply = unsafe extern "C" fn(*mut c_void, &Product) -> i32;
pub type Allocate = unsafe extern "C" fn(*mut c_void, usize) -> *mut c_void;
pub type Deallocate = unsafe extern "C" fn(*mut c_void, *mut c_void);
pub type Compile = unsafe extern "C" fn(*mut c_void, *const c_char) -> Failure;
pub type Launch = unsafe extern "C" fn(*mut c_void, &MetalDispatch) -> Failure;
pub type Upload = unsafe extern "C" fn(*mut c_void, MetalMemory, *const c_void, usize) -> Failure;
pub type Download = unsafe extern "C" fn(*mut c_void, *mut c_void, MetalMemory, usize) -> Failure;
pub type Failure = *const c_char;

/// Maps `None` to `NO_DIM`. A caller's own `NO_DIM` becomes the next number, so that it is refused
/// as out of range.
pub fn dim(dim: Option<i32>) -> i32 {
    dim.map_or(NO_DIM, |dim| dim.max(NO_DIM + 1))
}

#[repr(C)]
pub struct Error {
    pub status: Status,
    pub message: *const c_char,
    pub op: *const c_char,
    pub argument: *const c_char,
    pub position: *const i64,
    pub rank: i32,
    pub value_kind: i32,
    pub value: ErrorValue,
    pub bound: i64,
}

#[repr(C)]
pub union ErrorValue {
    pub integer: i64,
    pub unsigned_integer: u64,
    pub number: f64,
    pub text: *const c_char,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Device {
    pub r#type: i32,
    pub index: i32,
}

#[repr(C)]
pub struct View<'a, Data> {
    pub data: Data,
    pub dtype: i32,
    pub rank: i32,
    pub shape: *const i64,
    pub strides: *const i64,
    pub device: Device,
    pub borrow: PhantomData<&'a ()>,
}

pub type In<'a> = View<'a, *const c_void>;
pub type Out<'a> = View<'a, *mut c_void>;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct MetalMemory {
    pub buffer: *mut c_void,
    pub offset: i64,
}

#[repr(C)]
pub struct MetalDispatch {
    pub kernel: *const c_char,
    pub buffers: *const *mut c_void,
    pub buffer_count: i32,
    pub written: u32,
    pub arguments: *const c_void,
    pub argument_bytes: usize,
    pub groups: i32,
    pub group_threads: i32,
}

#[repr(C)]
pub struct MetalLauncher {
    pub user_data: *mut c_void,
    pub compile: Compile,
    pub launch: Launch,
    pub allocate: Allocate,
    pub deallocate: Deallocate,
    pub upload: Upload,
    pub download: Download,
}

#[repr(C)]
pub struct OutputAllocator {
    pub allocate: unsafe extern "C" fn(*mut c_void, i32, *const i64) -> *mut c_void,
    pub user_data: *mut c_void,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Dims {
    pub rank: i32,
    pub values: [i64; MAX_RANK],
}

/// `lk_number`, `lk_integer` and `lk_unsigned`.
#[repr(C)]
pub struct Scalar<'a, T> {
    pub value: T,
    pub tensor: Option<&'a In<'a>>,
}

pub type Number<'a> = Scalar<'a, f64>;

impl<T> From<T> for Scalar<'_, T> {
    fn from(value: T) -> Self {
        Self {
            value,
            tensor: None,
        }
    }
}

impl<'a> Number<'a> {
    pub fn tensor(tensor: &'a In<'a>) -> Self {
        Self {
            value: 0.0,
            tensor: Some(tensor),
        }
    }
}

#[repr(C)]
pub struct Info {
    pub version: *const c_char,
    pub simd_target: *const c_char,
    pub simd_targets: *const *const c_char,
    pub cuda_devices: *const *const c_char,
    pub num_threads: i32,
    pub built_with_cuda: bool,
}

/// Declares a struct that starts with its size, and whose `Default` is its init function.
macro_rules! sized {
    ($init:ident, $name:ident $(<$life:lifetime>)? { $($field:ident: $kind:ty,)* }) => {
        #[repr(C)]
        pub struct $name $(<$life>)? {
            pub size: usize,
            $(pub $field: $kind,)*
        }

        impl $(<$life>)? Default for $name $(<$life>)? {
            fn default() -> Self {
                extern "C" {
                    fn $init(to: *mut c_void, size: usize);
                }
                let mut value = MaybeUninit::<Self>::uninit();
                // SAFETY: the function writes every byte, and leaves each pointer null.
                unsafe {
                    $init(value.as_mut_ptr().cast(), size_of::<Self>());
                    value.assume_init()
                }
            }
        }
    };
}

sized!(lk_context_options_init, ContextOptions<'a> {
    device: Device,
    num_threads: i32,
    deferred_checks: bool,
    stream: *mut c_void,
    simd_target: *const c_char,
    user_data: *mut c_void,
    parallel_for: Option<ParallelFor>,
    allocate: Option<Allocate>,
    deallocate: Option<Deallocate>,
    metal_launcher: Option<&'a MetalLauncher>,
});

sized!(lk_cross_entropy_options_init, CrossEntropyOptions<'a> {
    weight: Option<&'a In<'a>>,
    dim: i32,
    reduction: i32,
    ignore_index: i64,
    label_smoothing: f64,
    logit_scale: f64,
    softcap: Option<&'a f64>,
    z_loss: f64,
    normalizer: Option<&'a Number<'a>>,
});

sized!(lk_token_logprobs_options_init, TokenLogprobsOptions<'a> {
    temperature: f64,
    logit_scale: f64,
    softcap: Option<&'a f64>,
    ignore_index: i64,
    support: Option<&'a In<'a>>,
    is_top1: Option<&'a Out<'a>>,
    mean_logit: Option<&'a Out<'a>>,
    log_sum_sq_probs: Option<&'a Out<'a>>,
    mean_logit_upstream: Option<&'a Number<'a>>,
    log_sum_sq_probs_upstream: Option<&'a Number<'a>>,
});

sized!(lk_divergence_options_init, DivergenceOptions<'a> {
    beta: f64,
    temperature: f64,
    mask: Option<&'a In<'a>>,
    reduction: i32,
    normalizer: Option<&'a Number<'a>>,
    vocab_size: Option<&'a i64>,
});

sized!(lk_model_head_init, ModelHead<'a> {
    hidden: Option<&'a In<'a>>,
    weight: Option<&'a In<'a>>,
    bias: Option<&'a In<'a>>,
    logit_scale: f64,
    softcap: Option<&'a f64>,
});

sized!(lk_linear_options_init, LinearOptions<'a> {
    linear_bias: Option<&'a In<'a>>,
    logits_dtype: Option<&'a i32>,
    workspace_bytes: Option<&'a i64>,
    user_data: *mut c_void,
    supports: Option<Supports>,
    multiply: Option<Multiply>,
});

sized!(lk_check_indices_options_init, CheckIndicesOptions<'a> {
    ignore_index: Option<&'a i64>,
});

sized!(lk_embedding_options_init, EmbeddingOptions<'a> {
    padding_idx: Option<&'a i64>,
});

sized!(lk_sample_options_init, SampleOptions<'a> {
    seed: Option<&'a Scalar<'a, u64>>,
    step: Option<&'a Scalar<'a, u64>>,
    on_invalid: i32,
    temperature: Number<'a>,
    top_k: Scalar<'a, i64>,
    top_p: Number<'a>,
    min_p: Number<'a>,
    bias_ids: Option<&'a In<'a>>,
    bias_values: Option<&'a In<'a>>,
    allowed: Option<&'a In<'a>>,
    prompt_ids: Option<&'a In<'a>>,
    output_ids: Option<&'a In<'a>>,
    repetition_penalty: Number<'a>,
    presence_penalty: Number<'a>,
    frequency_penalty: Number<'a>,
    no_repeat_ngram_size: Scalar<'a, i64>,
});

sized!(lk_sample_outputs_init, SampleOutputs<'a> {
    tokens: Option<&'a Out<'a>>,
    status: Option<&'a Out<'a>>,
    logprobs: Option<&'a Out<'a>>,
    top_ids: Option<&'a Out<'a>>,
    top_logprobs: Option<&'a Out<'a>>,
});

sized!(lk_sample_request_init, SampleRequest<'a> {
    seed: Option<&'a u64>,
    step: Option<&'a u64>,
    temperature: f64,
    top_k: i64,
    top_p: f64,
    min_p: f64,
    logit_bias: List<'a, TokenBias>,
    allowed: List<'a, i32>,
    prompt_ids: List<'a, i64>,
    output_ids: List<'a, i64>,
    repetition_penalty: f64,
    presence_penalty: f64,
    frequency_penalty: f64,
    no_repeat_ngram_size: i64,
});

sized!(lk_compare_options_init, CompareOptions<'a> {
    rule: i32,
    equal_nan: bool,
    atol: Option<&'a f64>,
    rtol: Option<&'a f64>,
});

sized!(
    lk_comparison_init,
    Comparison {
        passed: bool,
        mere: f64,
        mare: f64,
        max_abs: f64,
        worst_index: Dims,
        count: i64,
        mismatch_count: i64,
        nan_count: i64,
        inf_count: i64,
        golden_nan_count: i64,
        golden_inf_count: i64,
    }
);

#[repr(C)]
pub struct TokenBias {
    pub id: i64,
    pub bias: f32,
}

/// A pointer and the count that follows it.
#[repr(C)]
pub struct List<'a, T>(*const T, usize, PhantomData<&'a T>);

impl<'a, T> List<'a, T> {
    pub fn new(items: Option<&'a [T]>) -> Self {
        let (start, count) = items.map_or((std::ptr::null(), 0), |it| (it.as_ptr(), it.len()));
        Self(start, count, PhantomData)
    }
}

#[repr(C)]
pub struct Product<'a> {
    pub a: In<'a>,
    pub b: In<'a>,
    pub out: Out<'a>,
    pub stream: *mut c_void,
    pub accumulate: bool,
}

#[repr(C)]
pub struct LinearGrads<'a> {
    pub input: Option<&'a Out<'a>>,
    pub linear_weight: Option<&'a Out<'a>>,
    pub linear_bias: Option<&'a Out<'a>>,
}

#[repr(C)]
pub struct TokenStats<'a> {
    pub counted: Out<'a>,
    pub correct: Out<'a>,
    pub entropy: Out<'a>,
}

extern "C" {
    pub fn lk_last_error() -> *const Error;
    pub fn lk_info(info: &mut *const Info) -> Status;
    pub fn lk_metal_fallback(reason: &mut *const c_char) -> Status;
    pub fn lk_context_create(context: &mut Context, options: &ContextOptions) -> Status;
    pub fn lk_context_destroy(context: Context);
    pub fn lk_context_num_threads(context: Context, num_threads: &mut i32) -> Status;
    pub fn lk_context_set_num_threads(context: Context, num_threads: i32) -> Status;

    pub fn lk_cross_entropy(
        context: Context,
        input: &In,
        target: &In,
        loss: &Out,
        options: &CrossEntropyOptions,
    ) -> Status;
    pub fn lk_cross_entropy_with_grad(
        context: Context,
        input: &In,
        target: &In,
        loss: &Out,
        grad: &Out,
        options: &CrossEntropyOptions,
        upstream: &Number,
    ) -> Status;
    pub fn lk_cross_entropy_forward(
        context: Context,
        input: &In,
        target: &In,
        loss: &Out,
        stats: &Out,
        options: &CrossEntropyOptions,
    ) -> Status;
    pub fn lk_cross_entropy_backward(
        context: Context,
        input: &In,
        target: &In,
        stats: &In,
        upstream: &Number,
        input_grad: Option<&Out>,
        target_grad: Option<&Out>,
        options: &CrossEntropyOptions,
    ) -> Status;
    pub fn lk_token_logprobs(
        context: Context,
        logits: &In,
        ids: &In,
        logprobs: &Out,
        entropy: Option<&Out>,
        options: &TokenLogprobsOptions,
    ) -> Status;
    pub fn lk_token_logprobs_backward(
        context: Context,
        logits: &In,
        ids: &In,
        logprobs_upstream: &Number,
        entropy_upstream: Option<&Number>,
        grad: &Out,
        options: &TokenLogprobsOptions,
    ) -> Status;

    pub fn lk_has_builtin_matmul(device: i32) -> bool;
    pub fn lk_linear_cross_entropy(
        context: Context,
        input: &In,
        linear_weight: &In,
        target: &In,
        loss: &Out,
        options: &CrossEntropyOptions,
        linear: &LinearOptions,
        stats: Option<&TokenStats>,
    ) -> Status;
    pub fn lk_linear_cross_entropy_with_grad(
        context: Context,
        input: &In,
        linear_weight: &In,
        target: &In,
        loss: &Out,
        grads: &LinearGrads,
        options: &CrossEntropyOptions,
        linear: &LinearOptions,
        upstream: &Number,
        stats: Option<&TokenStats>,
    ) -> Status;
    pub fn lk_linear_token_logprobs(
        context: Context,
        input: &In,
        linear_weight: &In,
        ids: &In,
        logprobs: &Out,
        entropy: Option<&Out>,
        options: &TokenLogprobsOptions,
        linear: &LinearOptions,
    ) -> Status;
    pub fn lk_linear_token_logprobs_backward(
        context: Context,
        input: &In,
        linear_weight: &In,
        ids: &In,
        logprobs_upstream: &Number,
        entropy_upstream: Option<&Number>,
        grads: &LinearGrads,
        options: &TokenLogprobsOptions,
        linear: &LinearOptions,
    ) -> Status;

    pub fn lk_divergence(
        context: Context,
        student: &In,
        teacher: &In,
        loss: &Out,
        options: &DivergenceOptions,
    ) -> Status;
    pub fn lk_divergence_with_grad(
        context: Context,
        student: &In,
        teacher: &In,
        loss: &Out,
        grad: &Out,
        options: &DivergenceOptions,
        upstream: &Number,
    ) -> Status;
    pub fn lk_linear_divergence(
        context: Context,
        student: &ModelHead,
        teacher: &ModelHead,
        loss: &Out,
        options: &DivergenceOptions,
        linear: &LinearOptions,
        entropy: Option<&Out>,
    ) -> Status;
    pub fn lk_linear_divergence_with_grad(
        context: Context,
        student: &ModelHead,
        teacher: &ModelHead,
        loss: &Out,
        grads: &LinearGrads,
        options: &DivergenceOptions,
        linear: &LinearOptions,
        upstream: &Number,
        entropy: Option<&Out>,
    ) -> Status;

    pub fn lk_check_indices(
        context: Context,
        ids: &In,
        size: i64,
        options: &CheckIndicesOptions,
    ) -> Status;
    pub fn lk_embedding(
        context: Context,
        input: &In,
        weight: &In,
        out: &Out,
        options: &EmbeddingOptions,
    ) -> Status;
    pub fn lk_embedding_backward(
        context: Context,
        input: &In,
        upstream: &In,
        grad: &Out,
        options: &EmbeddingOptions,
    ) -> Status;
    pub fn lk_index_select(context: Context, input: &In, dim: i32, index: &In, out: &Out)
        -> Status;
    pub fn lk_index_select_backward(
        context: Context,
        dim: i32,
        index: &In,
        upstream: &In,
        grad: &Out,
    ) -> Status;
    pub fn lk_gather(context: Context, input: &In, dim: i32, index: &In, out: &Out) -> Status;
    pub fn lk_gather_backward(
        context: Context,
        dim: i32,
        index: &In,
        upstream: &In,
        grad: &Out,
    ) -> Status;
    pub fn lk_index(context: Context, input: &In, key: &In, out: &Out) -> Status;
    pub fn lk_index_backward(context: Context, key: &In, upstream: &In, grad: &Out) -> Status;
    pub fn lk_masked_select(
        context: Context,
        input: &In,
        mask: &In,
        out: &Out,
        count: &mut i64,
    ) -> Status;
    pub fn lk_masked_select_backward(
        context: Context,
        mask: &In,
        upstream: &In,
        grad: &Out,
    ) -> Status;

    pub fn lk_argmax(context: Context, input: &In, indices: &Out, dim: i32) -> Status;
    pub fn lk_argmin(context: Context, input: &In, indices: &Out, dim: i32) -> Status;
    pub fn lk_count_nan(context: Context, input: &In, counts: &Out, dim: i32) -> Status;
    pub fn lk_max(context: Context, input: &In, values: &Out, indices: &Out, dim: i32) -> Status;
    pub fn lk_min(context: Context, input: &In, values: &Out, indices: &Out, dim: i32) -> Status;
    pub fn lk_topk(
        context: Context,
        input: &In,
        k: i64,
        values: &Out,
        indices: &Out,
        dim: i32,
    ) -> Status;
    pub fn lk_topk_backward(
        context: Context,
        indices: &In,
        upstream: &In,
        grad: &Out,
        dim: i32,
    ) -> Status;
    pub fn lk_softmax(context: Context, input: &In, out: &Out, dim: i32) -> Status;
    pub fn lk_log_softmax(context: Context, input: &In, out: &Out, dim: i32) -> Status;
    pub fn lk_logsumexp(context: Context, input: &In, out: &Out, dim: i32) -> Status;
    pub fn lk_softmax_backward(
        context: Context,
        input: &In,
        upstream: &In,
        grad: &Out,
        dim: i32,
    ) -> Status;
    pub fn lk_log_softmax_backward(
        context: Context,
        input: &In,
        upstream: &In,
        grad: &Out,
        dim: i32,
    ) -> Status;
    pub fn lk_logsumexp_backward(
        context: Context,
        input: &In,
        upstream: &In,
        grad: &Out,
        dim: i32,
    ) -> Status;

    pub fn lk_sample(
        context: Context,
        logits: &In,
        tokens: &Out,
        options: &SampleOptions,
    ) -> Status;
    pub fn lk_sample_with_logprobs(
        context: Context,
        logits: &In,
        outputs: &SampleOutputs,
        options: &SampleOptions,
    ) -> Status;
    pub fn lk_sampling_probs(
        context: Context,
        logits: &In,
        probs: &Out,
        options: &SampleOptions,
    ) -> Status;
    pub fn lk_verify_draft(
        context: Context,
        logits: &In,
        draft_ids: &In,
        tokens: &Out,
        counts: &Out,
        options: &SampleOptions,
        draft_probs: Option<&In>,
    ) -> Status;
    pub fn lk_sample_requests(
        context: Context,
        logits: &In,
        requests: *const SampleRequest,
        count: usize,
        outputs: &SampleOutputs,
        on_invalid: i32,
    ) -> Status;
    pub fn lk_sampler_create(sampler: &mut Sampler, options: &SampleOptions) -> Status;
    pub fn lk_sampler_destroy(sampler: Sampler);
    pub fn lk_sampler_set_options(sampler: Sampler, options: &SampleOptions) -> Status;
    pub fn lk_sampler_sample(
        sampler: Sampler,
        context: Context,
        logits: &In,
        tokens: &Out,
    ) -> Status;

    pub fn lk_compare(
        context: Context,
        actual: &In,
        golden: &In,
        comparison: &mut Comparison,
        options: &CompareOptions,
    ) -> Status;
}

/// Calls a function of this module that takes a context first, and turns its status into a Result.
macro_rules! call {
    ($function:path, $context:expr $(, $argument:expr)* $(,)?) => {
        // SAFETY: the context is alive and ours alone; for the rest see this module's comment.
        $crate::error::check(unsafe { $function($crate::Context::raw($context) $(, $argument)*) })
    };
}
pub(crate) use call;
