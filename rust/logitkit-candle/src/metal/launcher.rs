//! Launches the library's Metal kernels on candle's queue.
//!
//! A buffer's handle is the address of its `Buffer`, and `user_data` that of the `MetalDevice`.
//! This file uses nothing else of the crate, because examples/metal_launcher.rs compiles it too.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char, c_void};
use std::sync::{Arc, Mutex};
use std::{ptr, slice};

use candle_core::{DType, MetalDevice, MetalError, Result};
use candle_metal_kernels::metal::{Buffer, ComputeCommandEncoder, ComputePipeline, Library};
use logitkit::raw::{MetalDispatch, MetalLauncher, MetalMemory};
use objc2_metal::{MTLCompileOptions, MTLSize};

/// The launcher must not be used after `gpu` has moved or been dropped.
pub(crate) fn launcher_for(gpu: &MetalDevice) -> MetalLauncher {
    MetalLauncher {
        user_data: ptr::from_ref(gpu).cast_mut().cast(),
        compile,
        launch,
        allocate,
        deallocate,
        upload,
        download,
    }
}

struct Kernels {
    library: Library,
    pipelines: BTreeMap<CString, ComputePipeline>,
}

/// By the registry id of the GPU, which all of candle's devices on that GPU share.
static KERNELS: Mutex<BTreeMap<u64, Kernels>> = Mutex::new(BTreeMap::new());

/// Returns null, or the message of the step's error.
///
/// # Safety
/// `user_data` comes from `launcher_for`.
unsafe fn failure_of(
    user_data: *mut c_void,
    step: impl FnOnce(&MetalDevice) -> Result<()>,
) -> *const c_char {
    thread_local!(static MESSAGE: RefCell<CString> = RefCell::default());
    // SAFETY: the caller's promise.
    let Err(error) = step(unsafe { &*user_data.cast() }) else {
        return ptr::null();
    };
    let kept = MESSAGE.try_with(|message| {
        message.replace(CString::new(error.to_string()).unwrap_or_default());
        message.borrow().as_ptr()
    });
    kept.unwrap_or(c"the thread is ending".as_ptr())
}

fn compile_once(gpu: &MetalDevice, source: &CStr) -> Result<()> {
    let mut all = KERNELS.lock().map_err(MetalError::from)?;
    if all.contains_key(&gpu.registry_id()) {
        return Ok(());
    }
    let options = MTLCompileOptions::new();
    // Its successor, `setMathMode`, needs macOS 15.
    #[allow(deprecated)]
    options.setFastMathEnabled(false);
    let library = gpu.new_library_with_source(&source.to_string_lossy(), Some(&options));
    let kernels = Kernels {
        library: library.map_err(MetalError::from)?,
        pipelines: BTreeMap::new(),
    };
    all.insert(gpu.registry_id(), kernels);
    Ok(())
}

fn pipeline(gpu: &MetalDevice, name: &CStr) -> Result<ComputePipeline> {
    let mut all = KERNELS.lock().map_err(MetalError::from)?;
    let Some(kernels) = all.get_mut(&gpu.registry_id()) else {
        candle_core::bail!("the kernels have not been compiled");
    };
    if let Some(known) = kernels.pipelines.get(name) {
        return Ok(known.clone());
    }
    let function = kernels.library.get_function(&name.to_string_lossy(), None);
    let made =
        function.and_then(|function| gpu.new_compute_pipeline_state_with_function(&function));
    let made = made.map_err(MetalError::from)?;
    kernels.pipelines.insert(name.into(), made.clone());
    Ok(made)
}

unsafe extern "C" fn compile(user_data: *mut c_void, source: *const c_char) -> *const c_char {
    // SAFETY: the library passes our `user_data` and a C string.
    unsafe { failure_of(user_data, |gpu| compile_once(gpu, CStr::from_ptr(source))) }
}

unsafe extern "C" fn launch(user_data: *mut c_void, step: &MetalDispatch) -> *const c_char {
    // SAFETY: the library passes a C string, and that many handles of live buffers.
    let (name, buffers) = unsafe {
        let buffers =
            slice::from_raw_parts(step.buffers.cast::<&Buffer>(), step.buffer_count as usize);
        (CStr::from_ptr(step.kernel), buffers)
    };
    let size = |width: i32| MTLSize {
        width: width as usize,
        height: 1,
        depth: 1,
    };
    let encode = |gpu: &MetalDevice| {
        let pipeline = pipeline(gpu, name)?;
        let most = pipeline.max_total_threads_per_threadgroup();
        if most < step.group_threads as usize {
            candle_core::bail!("this GPU runs it in groups of at most {most} threads");
        }
        let guard = gpu.command_encoder()?;
        let encoder: &ComputeCommandEncoder = guard.as_ref();
        encoder.set_compute_pipeline_state(&pipeline);
        // candle's buffers are untracked. It places barriers by what is bound as input or output.
        for (slot, &buffer) in buffers.iter().enumerate() {
            match step.written >> slot & 1 {
                0 => encoder.set_input_buffer(slot, Some(buffer), 0),
                _ => encoder.set_output_buffer(slot, Some(buffer), 0),
            }
        }
        encoder.set_bytes_directly(buffers.len(), step.argument_bytes, step.arguments);
        encoder.dispatch_thread_groups(size(step.groups), size(step.group_threads));
        Ok(())
    };
    // SAFETY: the library passes our `user_data`.
    unsafe { failure_of(user_data, encode) }
}

unsafe extern "C" fn allocate(user_data: *mut c_void, bytes: usize) -> *mut c_void {
    // SAFETY: the library passes our `user_data`.
    let gpu: &MetalDevice = unsafe { &*user_data.cast() };
    let buffer = gpu.new_buffer(bytes, DType::U8, "logitkit");
    buffer.map_or(ptr::null_mut(), |buffer| {
        Arc::into_raw(buffer).cast_mut().cast()
    })
}

/// This returns the buffer to candle's pool, whose later uses come later in the queue.
unsafe extern "C" fn deallocate(_: *mut c_void, buffer: *mut c_void) {
    // SAFETY: the handle comes from `allocate`, and is given back once.
    drop(unsafe { Arc::from_raw(buffer.cast::<Buffer>()) });
}

unsafe extern "C" fn upload(
    user_data: *mut c_void,
    to: MetalMemory,
    from: *const c_void,
    bytes: usize,
) -> *const c_char {
    // SAFETY: the library passes our `user_data`, a live buffer, and that many bytes.
    unsafe {
        failure_of(user_data, |gpu| {
            let staged =
                gpu.new_buffer_with_data(slice::from_raw_parts(from.cast::<u8>(), bytes))?;
            let mut blit = gpu.blit_command_encoder()?;
            blit.copy_from_buffer(&staged, 0, &*to.buffer.cast(), to.offset as usize, bytes);
            Ok(())
        })
    }
}

unsafe extern "C" fn download(
    user_data: *mut c_void,
    to: *mut c_void,
    from: MetalMemory,
    bytes: usize,
) -> *const c_char {
    // SAFETY: as in `upload`. The staged buffer is shared with the CPU, and the copy has completed.
    unsafe {
        failure_of(user_data, |gpu| {
            let staged = gpu.allocate_buffer(bytes)?;
            let mut blit = gpu.blit_command_encoder()?;
            blit.copy_from_buffer(
                &*from.buffer.cast(),
                from.offset as usize,
                &staged,
                0,
                bytes,
            );
            drop(blit); // It holds the queue's lock.
            gpu.flush_and_wait_current()?;
            ptr::copy_nonoverlapping(staged.contents(), to.cast(), bytes);
            Ok(())
        })
    }
}
