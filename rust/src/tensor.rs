//! Slices with shapes. The library trusts a view's extent, so the checks here keep the crate safe.

use std::alloc::{alloc_zeroed, Layout};
use std::ffi::c_void;
use std::marker::PhantomData;
use std::{ptr, slice};

use crate::ffi::{self, Dims, MAX_RANK};
use crate::{Element, Error, ErrorKind, Result};

const CPU: ffi::Device = ffi::Device {
    r#type: ffi::CPU,
    index: 0,
};

/// A tensor that a call reads: a slice and a shape of up to 8 axes.
#[derive(Clone, Copy, Debug)]
pub struct View<'a, T> {
    data: &'a [T],
    shape: Dims,
    strides: Option<Dims>,
}

impl<'a, T: Element> View<'a, T> {
    /// Dense and row-major. The shape must hold exactly the slice's elements.
    pub fn new(data: &'a [T], shape: &[usize]) -> Result<Self> {
        Ok(Self {
            data,
            shape: dense(shape, data.len())?,
            strides: None,
        })
    }

    /// With one axis.
    pub fn vector(data: &'a [T]) -> Self {
        let mut shape = Dims {
            rank: 1,
            ..Dims::default()
        };
        shape.values[0] = data.len() as i64;
        Self {
            data,
            shape,
            strides: None,
        }
    }

    /// With shape `[]`.
    pub fn scalar(value: &'a T) -> Self {
        Self {
            data: slice::from_ref(value),
            shape: Dims::default(),
            strides: None,
        }
    }

    /// With strides in elements, from the slice's start. Every element must lie within the slice.
    pub fn strided(data: &'a [T], shape: &[usize], strides: &[usize]) -> Result<Self> {
        let last = || {
            shape
                .iter()
                .zip(strides)
                .try_fold(0usize, |offset, (size, stride)| {
                    offset.checked_add((size - 1).checked_mul(*stride)?)
                })
        };
        let fits = shape.contains(&0) || last().is_some_and(|last| last < data.len());
        if strides.len() != shape.len() || !fits {
            let why = format!(
                "with strides {strides:?} does not fit a slice of {} elements",
                data.len()
            );
            return Err(Error::of_shape(ErrorKind::Value, shape, &why));
        }
        Ok(Self {
            data,
            shape: dims(shape)?,
            strides: Some(dims(strides)?),
        })
    }

    /// The size of each axis.
    pub fn shape(&self) -> Vec<usize> {
        sizes(&self.shape)
    }

    /// 0 for an axis that does not exist.
    pub(crate) fn size(&self, dim: i32) -> usize {
        self.axis(dim)
            .map_or(0, |axis| self.shape.values[axis] as usize)
    }

    fn axis(&self, dim: i32) -> Option<usize> {
        let rank = self.shape.rank;
        (-rank..rank)
            .contains(&dim)
            .then(|| dim.rem_euclid(rank) as usize)
    }

    pub(crate) fn raw(&self) -> ffi::In<'_> {
        raw::<T, _>(
            self.data.as_ptr().cast(),
            &self.shape,
            self.strides.as_ref(),
        )
    }
}

/// A result: dense and row-major.
#[derive(Clone, Debug)]
pub struct Tensor<T> {
    data: Vec<T>,
    shape: Dims,
}

impl<T: Element> Tensor<T> {
    /// The elements, in row-major order.
    pub fn data(&self) -> &[T] {
        &self.data
    }

    /// The elements, without a copy.
    pub fn into_vec(self) -> Vec<T> {
        self.data
    }

    /// The size of each axis.
    pub fn shape(&self) -> Vec<usize> {
        sizes(&self.shape)
    }

    /// The only element.
    ///
    /// # Panics
    /// Unless there is exactly one.
    pub fn item(&self) -> T {
        assert!(
            self.data.len() == 1,
            "item: the tensor has shape {:?}",
            self.shape()
        );
        self.data[0]
    }

    /// As the input of another call.
    pub fn view(&self) -> View<'_, T> {
        View {
            data: &self.data,
            shape: self.shape,
            strides: None,
        }
    }

    /// Unlike `vec!`, it returns an error where memory runs out.
    pub(crate) fn zeros(shape: &[usize]) -> Result<Self> {
        let dims = dims(shape)?;
        let no_memory = || Error::of_shape(ErrorKind::OutOfMemory, shape, "does not fit in memory");
        let count = element_count(shape).ok_or_else(no_memory)?;
        if count == 0 {
            return Ok(Self {
                data: Vec::new(),
                shape: dims,
            });
        }
        let layout = Layout::array::<T>(count).map_err(|_| no_memory())?;
        // SAFETY: the layout is not empty.
        let start = unsafe { alloc_zeroed(layout) };
        if start.is_null() {
            return Err(no_memory());
        }
        // SAFETY: the memory has the layout of this Vec, and zeros are a value of every Element.
        let data = unsafe { Vec::from_raw_parts(start.cast(), count, count) };
        Ok(Self { data, shape: dims })
    }

    pub(crate) fn raw_mut(&mut self) -> ffi::Out<'_> {
        raw::<T, _>(self.data.as_mut_ptr().cast(), &self.shape, None)
    }
}

/// A result that is allocated during the call, when the library has worked out its shape.
pub(crate) struct Output<T> {
    tensor: Tensor<T>,
    allocator: ffi::OutputAllocator,
    chosen_size: i64,
}

impl<T: Element> Output<T> {
    pub fn new() -> Self {
        Self::with_size(0)
    }

    /// For the sampler's `top_ids`, whose last size is the caller's choice.
    pub fn with_size(size: usize) -> Self {
        Self {
            tensor: Tensor {
                data: Vec::new(),
                shape: View::<T>::vector(&[]).shape,
            },
            allocator: ffi::OutputAllocator {
                allocate: allocate::<T>,
                user_data: ptr::null_mut(),
            },
            chosen_size: saturated(size),
        }
    }

    pub fn raw_mut(&mut self) -> ffi::Out<'_> {
        self.allocator.user_data = ptr::addr_of_mut!(self.tensor).cast();
        ffi::View {
            data: ptr::addr_of_mut!(self.allocator).cast(),
            dtype: T::DTYPE,
            rank: ffi::TO_ALLOCATE,
            shape: &self.chosen_size,
            strides: ptr::null(),
            device: CPU,
            borrow: PhantomData,
        }
    }

    /// The result, once the call has succeeded.
    pub fn take(self) -> Tensor<T> {
        self.tensor
    }
}

/// # Safety
/// `tensor` points to a `Tensor<T>` that nothing else is using, and `shape` to `rank` sizes.
unsafe extern "C" fn allocate<T: Element>(
    tensor: *mut c_void,
    rank: i32,
    shape: *const i64,
) -> *mut c_void {
    // SAFETY: the caller's promise.
    let (tensor, shape) = unsafe {
        (
            &mut *tensor.cast::<Tensor<T>>(),
            slice::from_raw_parts(shape, rank as usize),
        )
    };
    let sizes: Vec<_> = shape.iter().map(|&size| size as usize).collect();
    Tensor::zeros(&sizes).map_or(ptr::null_mut(), |zeros| {
        *tensor = zeros;
        tensor.data.as_mut_ptr().cast()
    })
}

/// A caller's slice that a call writes.
pub(crate) struct ViewMut<'a, T> {
    data: &'a mut [T],
    shape: Dims,
}

impl<'a, T: Element> ViewMut<'a, T> {
    pub fn new(data: &'a mut [T], shape: &[usize]) -> Result<Self> {
        Ok(Self {
            shape: dense(shape, data.len())?,
            data,
        })
    }

    /// An input and an output on the same memory. Rust's aliasing rules require that both come from
    /// one pointer.
    pub fn raw_in_place(&mut self) -> (ffi::In<'_>, ffi::Out<'_>) {
        let data = self.data.as_mut_ptr().cast();
        (
            raw::<T, _>(data as *const _, &self.shape, None),
            raw::<T, _>(data, &self.shape, None),
        )
    }

    pub fn raw_mut(&mut self) -> ffi::Out<'_> {
        self.raw_in_place().1
    }
}

pub(crate) fn sizes(dims: &Dims) -> Vec<usize> {
    dims.values[..dims.rank as usize]
        .iter()
        .map(|&size| size as usize)
        .collect()
}

/// Clamps a size to i64, where it is still too large for any tensor.
pub(crate) fn saturated(size: usize) -> i64 {
    size.try_into().unwrap_or(i64::MAX)
}

fn raw<'a, T: Element, Data>(
    data: Data,
    shape: &'a Dims,
    strides: Option<&'a Dims>,
) -> ffi::View<'a, Data> {
    ffi::View {
        data,
        dtype: T::DTYPE,
        rank: shape.rank,
        shape: shape.values.as_ptr(),
        strides: strides.map_or(ptr::null(), |strides| strides.values.as_ptr()),
        device: CPU,
        borrow: PhantomData,
    }
}

fn element_count(shape: &[usize]) -> Option<usize> {
    shape
        .iter()
        .try_fold(1usize, |count, &size| count.checked_mul(size))
}

fn dense(shape: &[usize], length: usize) -> Result<Dims> {
    if element_count(shape) != Some(length) {
        let why = format!("does not fit a slice of {length} elements");
        return Err(Error::of_shape(ErrorKind::Value, shape, &why));
    }
    dims(shape)
}

fn dims(sizes: &[usize]) -> Result<Dims> {
    if sizes.len() > MAX_RANK {
        let why = format!("has {} axes; at most {MAX_RANK} are supported", sizes.len());
        return Err(Error::of_shape(ErrorKind::Value, sizes, &why));
    }
    let mut dims = Dims {
        rank: sizes.len() as i32,
        ..Dims::default()
    };
    for (value, &size) in dims.values.iter_mut().zip(sizes) {
        *value = saturated(size);
    }
    Ok(dims)
}
