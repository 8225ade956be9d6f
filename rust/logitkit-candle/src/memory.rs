//! Finds the address of candle's storage, and allocates new storage without clearing it.

use std::ffi::c_void;

use candle_core::{CpuStorage, DType, Device, Storage};
use logitkit::raw;

/// The library's number for a dtype. It has none for candle's packed 4-bit and 6-bit floats.
pub(crate) fn raw_dtype(dtype: DType) -> Option<i32> {
    Some(match dtype {
        DType::U8 => raw::UINT8,
        DType::U32 => raw::UINT32,
        DType::I16 => raw::INT16,
        DType::I32 => raw::INT32,
        DType::I64 => raw::INT64,
        DType::BF16 => raw::BFLOAT16,
        DType::F16 => raw::FLOAT16,
        DType::F32 => raw::FLOAT32,
        DType::F64 => raw::FLOAT64,
        DType::F8E4M3 => raw::FLOAT8,
        _ => return None,
    })
}

/// Expands `$each!` for the variants that `raw_dtype` knows. `DType`, `CpuStorage` and
/// `CudaStorageSlice` all use these names.
macro_rules! for_each_dtype {
    ($each:ident) => {
        $each!(U8, U32, I16, I32, I64, BF16, F16, F32, F64, F8E4M3)
    };
}
#[cfg(feature = "cuda")]
pub(crate) use for_each_dtype;

/// The first element's address, or on Metal the buffer's handle, and the number of elements.
pub(crate) fn extent(storage: &Storage) -> Option<(*const c_void, usize)> {
    macro_rules! extents {
        ($($dtype:ident),*) => {
            match storage {
                $(Storage::Cpu(CpuStorage::$dtype(all)) => Some((all.as_ptr().cast(), all.len())),)*
                #[cfg(feature = "cuda")]
                Storage::Cuda(storage) => crate::cuda::extent(storage),
                #[cfg(feature = "metal")]
                Storage::Metal(storage) => Some(crate::metal::extent(storage)),
                _ => None,
            }
        };
    }
    for_each_dtype!(extents)
}

/// Storage for a result, which candle may not see until a kernel has filled it.
pub(crate) struct Unwritten {
    storage: Storage,
    count: usize,
}

impl Unwritten {
    /// Returns the storage and its address, or nothing if memory has run out.
    pub fn new(device: &Device, dtype: DType, count: usize) -> Option<(Self, *mut c_void)> {
        macro_rules! allocations {
            ($($dtype:ident),*) => {
                match (device, dtype) {
                    $((Device::Cpu, DType::$dtype) => {
                        let (all, address) = reserved(count)?;
                        (Storage::Cpu(CpuStorage::$dtype(all)), address)
                    })*
                    #[cfg(feature = "cuda")]
                    (Device::Cuda(gpu), _) => crate::cuda::allocate(gpu, dtype, count)?,
                    #[cfg(feature = "metal")]
                    (Device::Metal(gpu), _) => crate::metal::allocate(gpu, dtype, count)?,
                    _ => return None,
                }
            };
        }
        let (storage, address) = for_each_dtype!(allocations);
        Some((Self { storage, count }, address))
    }

    /// # Safety
    /// A kernel has written every element, or is queued to on the device's stream.
    pub unsafe fn assume_written(mut self) -> Storage {
        macro_rules! completions {
            ($($dtype:ident),*) => {
                match &mut self.storage {
                    // SAFETY: `new` reserved that many elements, and the caller vouches for them.
                    $(Storage::Cpu(CpuStorage::$dtype(all)) => unsafe { all.set_len(self.count) },)*
                    #[cfg(feature = "cuda")]
                    Storage::Cuda(storage) => drop(crate::cuda::address_to_write(storage)),
                    _ => {}
                }
            };
        }
        for_each_dtype!(completions);
        self.storage
    }
}

fn reserved<T>(count: usize) -> Option<(Vec<T>, *mut c_void)> {
    let mut all = Vec::<T>::new();
    all.try_reserve_exact(count).ok()?;
    let address = all.as_mut_ptr().cast();
    #[cfg(target_os = "linux")]
    advise_huge_pages(address, count * size_of::<T>());
    Some((all, address))
}

/// The page faults of fresh memory in small pages cost more than the kernel that fills it.
#[cfg(target_os = "linux")]
fn advise_huge_pages(start: *mut c_void, bytes: usize) {
    const HUGE_PAGE: usize = 2 << 20;
    let skipped = start.addr().wrapping_neg() % HUGE_PAGE;
    let whole = bytes.saturating_sub(skipped) / HUGE_PAGE * HUGE_PAGE;
    if whole > 0 {
        // SAFETY: the range lies within the allocation, and this advice changes no content.
        unsafe { libc::madvise(start.byte_add(skipped), whole, libc::MADV_HUGEPAGE) };
    }
}
