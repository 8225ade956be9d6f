//! candle's Metal buffers, as the handles that the library takes.

mod launcher;

use std::ffi::c_void;
use std::ptr;
use std::sync::{Arc, Once};

use candle_core::backend::BackendStorage;
use candle_core::op::BackpropOp;
use candle_core::{DType, MetalDevice, MetalStorage, Storage, Tensor};
use candle_metal_kernels::metal::Buffer;
use logitkit::raw::MetalMemory;

pub(crate) use launcher::launcher_for;

/// The buffer's handle, and the number of elements that it has room for.
pub(crate) fn extent(storage: &MetalStorage) -> (*const c_void, usize) {
    let buffer = storage.buffer();
    (
        ptr::from_ref(buffer).cast(),
        buffer.length() / storage.dtype().size_in_bytes(),
    )
}

/// Uninitialised storage from candle's pool, and its handle.
pub(crate) fn allocate(
    gpu: &MetalDevice,
    dtype: DType,
    count: usize,
) -> Option<(Storage, *mut c_void)> {
    // candle rounds the size up to a power of two without checking it.
    count.checked_mul(2 * dtype.size_in_bytes())?;
    let buffer = gpu.new_buffer(count, dtype, "logitkit").ok()?;
    let handle = Arc::as_ptr(&buffer).cast_mut().cast();
    let storage = MetalStorage::new(buffer, gpu.clone(), count, dtype);
    Some((Storage::Metal(storage), handle))
}

/// A tensor of one axis that shares `memory`, and claims `count` elements from there on.
///
/// # Safety
/// `memory` is in a live buffer of `gpu`, and no element past its end is used.
pub(crate) unsafe fn shared(
    gpu: &MetalDevice,
    memory: MetalMemory,
    dtype: DType,
    count: usize,
) -> candle_core::Result<Tensor> {
    // SAFETY: the caller's promise.
    let buffer = Arc::new(unsafe { &*memory.buffer.cast::<Buffer>() }.clone());
    let start = memory.offset as usize / dtype.size_in_bytes();
    let storage = Storage::Metal(MetalStorage::new(buffer, gpu.clone(), start + count, dtype));
    Tensor::from_storage(storage, start + count, BackpropOp::none(), false).narrow(0, start, count)
}

/// The crate never prints, so the warning goes to `tracing`, or to `log` if that has no subscriber.
pub(crate) fn warn_once_of_a_fallback() {
    static WARNING: Once = Once::new();
    if let Some(reason) = crate::info().ok().and_then(|info| info.metal_fallback) {
        WARNING.call_once(|| tracing::warn!("{reason}"));
    }
}
