//! candle's CUDA stream and buffers, as the pointers that the library takes.
//!
//! cudarc orders the uses of a buffer on different streams with events. Asking for an address makes
//! the stream wait for earlier uses, and then records a new one. So each address is asked for twice:
//! before the call, to wait, and after it, so that the recorded use comes after our kernels.

use std::ffi::c_void;

use candle_core::cuda::cudarc::driver::{DevicePtr, DevicePtrMut};
use candle_core::cuda::{CudaStorageSlice, WrapErr};
use candle_core::{CudaDevice, CudaStorage, DType, Result, Storage};

use crate::memory::for_each_dtype;

/// Makes the GPU current on this thread, and returns its `cudaStream_t`. That is usually the handle
/// that stands for the calling thread's own stream.
pub(crate) fn bound_stream(gpu: &CudaDevice) -> Result<*mut c_void> {
    let stream = gpu.cuda_stream();
    stream.context().bind_to_thread().w()?;
    Ok(stream.cu_stream().cast())
}

/// The first element's address and the number of elements, for reading.
pub(crate) fn extent(storage: &CudaStorage) -> Option<(*const c_void, usize)> {
    let stream = storage.device.cuda_stream();
    macro_rules! extents {
        ($($dtype:ident),*) => {
            match &storage.slice {
                $(CudaStorageSlice::$dtype(all) => (all.device_ptr(&stream).0, all.len()),)*
                _ => return None,
            }
        };
    }
    let (address, count) = for_each_dtype!(extents);
    Some((address as *const c_void, count))
}

pub(crate) fn address_to_write(storage: &mut CudaStorage) -> Option<*mut c_void> {
    let stream = storage.device.cuda_stream();
    macro_rules! addresses {
        ($($dtype:ident),*) => {
            match &mut storage.slice {
                $(CudaStorageSlice::$dtype(all) => all.device_ptr_mut(&stream).0,)*
                _ => return None,
            }
        };
    }
    Some(for_each_dtype!(addresses) as *mut c_void)
}

/// Uninitialised storage from candle's allocator, and its address.
pub(crate) fn allocate(
    gpu: &CudaDevice,
    dtype: DType,
    count: usize,
) -> Option<(Storage, *mut c_void)> {
    let count = count.max(1); // cuMemAlloc refuses 0 bytes.
    macro_rules! allocations {
        ($($dtype:ident),*) => {
            match dtype {
                // SAFETY: `Unwritten` hides the memory until a kernel has filled it.
                $(DType::$dtype => CudaStorageSlice::$dtype(unsafe { gpu.alloc(count) }.ok()?),)*
                _ => return None,
            }
        };
    }
    let mut storage = CudaStorage {
        slice: for_each_dtype!(allocations),
        device: gpu.clone(),
    };
    let address = address_to_write(&mut storage)?;
    Some((Storage::Cuda(storage), address))
}
