//! candle's tensors as the library's views. The library trusts a view's extent and dtype, so the
//! checks here keep the crate safe.

use std::cell::Cell;
use std::ffi::c_void;
use std::marker::PhantomData;
use std::{ptr, slice};

use candle_core::{DType, Device, Layout, Result, Shape, StorageRef, Tensor};
use logitkit::{ErrorKind, raw};

use crate::autograd::Computed;
use crate::call::Call;
use crate::context::raw_device;
use crate::memory::{Unwritten, extent, raw_dtype};

/// A tensor that a call reads. It cannot change while this lives.
pub(crate) struct Input<'a> {
    storage: StorageRef<'a>,
    first: raw::MetalMemory,
    dtype: i32,
    shape: Vec<i64>,
    strides: Vec<i64>,
    device: raw::Device,
}

/// The `data` of a view that starts at `place`. Off Metal, `place.buffer` is an address.
fn data_of(place: &raw::MetalMemory, device: raw::Device) -> *mut c_void {
    match device.r#type {
        raw::METAL => ptr::from_ref(place).cast_mut().cast(),
        _ => place.buffer.wrapping_byte_offset(place.offset as isize),
    }
}

impl<'a> Input<'a> {
    pub fn new(call: &Call, name: &str, tensor: &'a Tensor) -> Result<Self> {
        let dtype = tensor.dtype();
        let raw_dtype = checked_dtype(call, name, dtype)?;
        let missing = match tensor.device() {
            Device::Cuda(_) if !cfg!(feature = "cuda") => Some(("CUDA", "cuda")),
            Device::Metal(_) if !cfg!(feature = "metal") => Some(("Metal", "metal")),
            _ => None,
        };
        if let Some((kind, feature)) = missing {
            let why =
                format!("is on a {kind} device. Turn on logitkit-candle's `{feature}` feature.");
            return Err(call.refusal(ErrorKind::Device, name, tensor.device(), &why));
        }
        let (storage, layout) = tensor.storage_and_layout();
        // candle lets a tensor claim more elements than its storage has, as `from_slice` can.
        let (start, count) = extent(&storage).unwrap_or((ptr::null(), 0));
        if !lies_within(layout, count) {
            let shape = tensor.dims();
            let why = format!("has shape {shape:?}, but its storage holds {count} elements.");
            return Err(call.refusal(ErrorKind::Value, name, shape, &why));
        }
        Ok(Self {
            storage,
            first: raw::MetalMemory {
                buffer: start.cast_mut(),
                offset: saturated(layout.start_offset() * dtype.size_in_bytes()),
            },
            dtype: raw_dtype,
            shape: signed(layout.dims()),
            strides: signed(layout.stride()),
            device: raw_device(call.device()),
        })
    }

    pub fn raw(&self) -> raw::In<'_> {
        raw::View {
            data: data_of(&self.first, self.device),
            dtype: self.dtype,
            rank: self.shape.len() as i32,
            shape: self.shape.as_ptr(),
            strides: self.strides.as_ptr(),
            device: self.device,
            borrow: PhantomData,
        }
    }
}

impl Drop for Input<'_> {
    /// On CUDA this records that the call's kernels read the storage: see cuda.rs.
    fn drop(&mut self) {
        extent(&self.storage);
    }
}

/// A dense tensor that a call writes.
pub(crate) struct Output<'a> {
    call: &'a Call,
    dtype: DType,
    raw_dtype: i32,
    /// The shape and place of an output that was allocated before the call.
    given: Option<(Vec<i64>, raw::MetalMemory)>,
    allocator: raw::OutputAllocator,
    allocated: Cell<Option<(Unwritten, Shape)>>,
}

impl<'a> Output<'a> {
    /// It is allocated during the call, when the library has worked out its shape.
    pub fn new(call: &'a Call, name: &str, dtype: DType) -> Result<Self> {
        Ok(Self {
            call,
            dtype,
            raw_dtype: checked_dtype(call, name, dtype)?,
            given: None,
            allocator: raw::OutputAllocator {
                allocate,
                user_data: ptr::null_mut(),
            },
            allocated: Cell::new(None),
        })
    }

    /// The gradient of `tensor`. A lookup's backward kernel learns the table's shape from it.
    pub fn gradient_of(call: &'a Call, tensor: &Tensor) -> Result<Self> {
        let mut output = Self::new(call, "grad", tensor.dtype())?;
        let shape = tensor.dims();
        let buffer = output.allocate(shape.into()).ok_or_else(|| {
            let why = format!("has shape {shape:?}, which does not fit in memory.");
            call.refusal(ErrorKind::OutOfMemory, "grad", shape, &why)
        })?;
        output.given = Some((signed(shape), raw::MetalMemory { buffer, offset: 0 }));
        Ok(output)
    }

    pub fn raw(&mut self) -> raw::Out<'_> {
        let device = raw_device(self.call.device());
        let this = ptr::from_mut(self);
        // SAFETY: `this` comes from a live reference. The view and the callback both derive from
        // it, so that neither invalidates the other under Rust's aliasing rules.
        unsafe {
            (*this).allocator.user_data = this.cast();
            let (data, rank, shape) = match &(*this).given {
                Some((shape, place)) => {
                    (data_of(place, device), shape.len() as i32, shape.as_ptr())
                }
                None => (
                    (&raw mut (*this).allocator).cast(),
                    raw::TO_ALLOCATE,
                    ptr::null(),
                ),
            };
            raw::View {
                data,
                dtype: (*this).raw_dtype,
                rank,
                shape,
                strides: ptr::null(),
                device,
                borrow: PhantomData,
            }
        }
    }

    /// # Panics
    /// Unless the call has succeeded.
    pub fn take(self) -> Computed {
        let allocated = self.allocated.into_inner();
        let (unwritten, shape) = allocated
            .filter(|_| self.call.has_succeeded())
            .expect("an output is taken only after its call has succeeded");
        Computed {
            // SAFETY: a call that succeeds writes every element of its outputs.
            storage: unsafe { unwritten.assume_written() },
            shape,
        }
    }

    /// An output that was asked for, as a tensor through which no gradient flows.
    pub fn tensor(output: Option<Self>) -> Option<Tensor> {
        output.map(|output| output.take().constant())
    }

    fn allocate(&self, shape: Shape) -> Option<*mut c_void> {
        let mut sizes = shape.dims().iter();
        let count = sizes.try_fold(1usize, |count, &size| count.checked_mul(size))?;
        let (unwritten, address) = Unwritten::new(self.call.device(), self.dtype, count)?;
        self.allocated.set(Some((unwritten, shape)));
        Some(address)
    }
}

/// # Safety
/// `output` points to an `Output`, and `shape` to `rank` sizes.
unsafe extern "C" fn allocate(output: *mut c_void, rank: i32, shape: *const i64) -> *mut c_void {
    // SAFETY: the caller's promise.
    let (output, shape) = unsafe {
        (
            &*output.cast::<Output>(),
            slice::from_raw_parts(shape, rank as usize),
        )
    };
    let sizes: Vec<_> = shape.iter().map(|&size| size as usize).collect();
    output.allocate(sizes.into()).unwrap_or(ptr::null_mut())
}

/// A detached copy on the CPU, or the tensor itself if it is there. candle's `to_device` copies the
/// whole storage, so a view such as the last row of the logits is first made dense.
pub(crate) fn on_host(tensor: &Tensor) -> Result<Tensor> {
    let tensor = tensor.detach();
    match tensor.device() {
        Device::Cpu => Ok(tensor),
        _ => tensor.force_contiguous()?.to_device(&Device::Cpu),
    }
}

/// The dtype in which the library computes, and keeps sums.
pub(crate) fn real_dtype(dtype: DType) -> DType {
    if dtype == DType::F64 {
        dtype
    } else {
        DType::F32
    }
}

/// Clamps a size to i64, where it is still too large for any tensor.
pub(crate) fn saturated(size: usize) -> i64 {
    size.try_into().unwrap_or(i64::MAX)
}

pub(crate) fn checked_dtype(call: &Call, name: &str, dtype: DType) -> Result<i32> {
    raw_dtype(dtype).ok_or_else(|| {
        let why = format!("is {dtype:?}, which logitkit does not support.");
        call.refusal(ErrorKind::Type, name, dtype, &why)
    })
}

fn signed(sizes: &[usize]) -> Vec<i64> {
    sizes.iter().copied().map(saturated).collect()
}

fn lies_within(layout: &Layout, count: usize) -> bool {
    let last = || {
        let mut axes = layout.dims().iter().zip(layout.stride());
        axes.try_fold(layout.start_offset(), |offset, (size, stride)| {
            offset.checked_add((size - 1).checked_mul(*stride)?)
        })
    };
    layout.dims().contains(&0) || last().is_some_and(|last| last < count)
}
