//! The library's contexts, which hold workspace between calls. Each thread has its own.

use std::cell::RefCell;
use std::ffi::c_void;
use std::ptr;

use candle_core::{Device, Result};
use logitkit::raw;

use crate::error::wrapped;

struct Context {
    raw: raw::Context,
    /// It is boxed because a Metal launcher keeps its address.
    device: Box<Device>,
}

thread_local! {
    /// There can be several for one device: while a rayon thread waits for the tasks of one call,
    /// it runs other jobs, and one of those may make another call.
    static IDLE: RefCell<Vec<Context>> = const { RefCell::new(Vec::new()) };
}

/// Calls `operator` with a context on `device` that nothing else is using.
pub(crate) fn with_context(
    device: &Device,
    operator: impl FnOnce(raw::Context) -> raw::Status,
) -> Result<()> {
    let idle = IDLE.try_with(|idle| {
        let mut idle = idle.borrow_mut();
        // A context keeps its Metal device's pool of buffers alive, so only one device's are kept.
        idle.retain(|it| {
            !(it.device.is_metal() && device.is_metal()) || it.device.same_device(device)
        });
        let place = idle.iter().rposition(|it| it.device.same_device(device))?;
        Some(idle.remove(place))
    });
    let context = idle
        .ok()
        .flatten()
        .map_or_else(|| Context::new(device), Ok)?;
    context.prepare()?;
    let result = raw::check(operator(context.raw)).map_err(wrapped);
    // This fails only while the thread is ending, and the context is then dropped.
    let _ = IDLE.try_with(|idle| idle.borrow_mut().push(context));
    result
}

/// The library's name for a device on which kernels run.
pub(crate) fn raw_device(device: &Device) -> raw::Device {
    let (r#type, index) = match device.location() {
        candle_core::DeviceLocation::Cuda { gpu_id } => (raw::CUDA, gpu_id as i32),
        // candle's number is a registry id. A Mac with Apple silicon has one GPU.
        candle_core::DeviceLocation::Metal { .. } => (raw::METAL, 0),
        candle_core::DeviceLocation::Cpu => (raw::CPU, 0),
    };
    raw::Device { r#type, index }
}

impl Context {
    fn new(device: &Device) -> Result<Self> {
        let device = Box::new(device.clone());
        let launcher = match &*device {
            #[cfg(feature = "metal")]
            Device::Metal(gpu) => Some(crate::metal::launcher_for(gpu)),
            _ => None,
        };
        let options = raw::ContextOptions {
            device: raw_device(&device),
            stream: match &*device {
                #[cfg(feature = "cuda")]
                Device::Cuda(gpu) => crate::cuda::bound_stream(gpu)?,
                _ => ptr::null_mut(),
            },
            parallel_for: Some(on_rayon),
            metal_launcher: launcher.as_ref(),
            ..Default::default()
        };
        let mut raw = ptr::null_mut();
        // SAFETY: the stream and the launcher last as long as `device`, which the context keeps.
        raw::check(unsafe { raw::lk_context_create(&mut raw, &options) }).map_err(wrapped)?;
        #[cfg(feature = "metal")]
        crate::metal::warn_once_of_a_fallback();
        Ok(Self { raw, device })
    }

    /// Follows what may have changed since the last call: the rayon pool, or the thread's GPU.
    fn prepare(&self) -> Result<()> {
        #[cfg(feature = "cuda")]
        if let Device::Cuda(gpu) = &*self.device {
            return crate::cuda::bound_stream(gpu).map(drop);
        }
        let threads = rayon::current_num_threads() as i32;
        // SAFETY: the context is alive.
        raw::check(unsafe { raw::lk_context_set_num_threads(self.raw, threads) }).map_err(wrapped)
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: nothing uses the context after this.
        unsafe { raw::lk_context_destroy(self.raw) }
    }
}

/// Runs the tasks on the current rayon pool, as candle runs its own. The calling thread takes the
/// first, so that work starts while the others wake up.
unsafe extern "C" fn on_rayon(_: *mut c_void, count: i32, task: raw::Task, job: *mut c_void) {
    let job = job.expose_provenance();
    // SAFETY: the library's tasks may run on any threads, and `job` outlives the scope below.
    let run = move |i| unsafe { task(ptr::with_exposed_provenance_mut(job), i) };
    rayon::in_place_scope(|scope| {
        for i in 1..count {
            scope.spawn(move |_| run(i));
        }
        run(0);
    });
}
