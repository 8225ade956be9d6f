//! Threads and workspace.

use std::ptr;

use crate::error::{check, owned};
use crate::ffi::{self, call};
use crate::Result;

/// Holds threads and reusable workspace, so keep it between calls. Give each thread its own.
#[derive(Debug)]
pub struct Context(ffi::Context);

// SAFETY: a context is tied to no thread, and every call borrows it mutably.
unsafe impl Send for Context {}

impl Context {
    /// With as many threads as the process's affinity and cgroup quota allow.
    pub fn new() -> Result<Self> {
        let mut context = ptr::null_mut();
        // SAFETY: the default options hold no pointer.
        check(unsafe { ffi::lk_context_create(&mut context, &Default::default()) })?;
        Ok(Self(context))
    }

    /// The threads that a large call uses.
    pub fn num_threads(&self) -> usize {
        let mut count = 0;
        // SAFETY: the context is alive, so this cannot fail.
        unsafe { ffi::lk_context_num_threads(self.0, &mut count) };
        count as usize
    }

    /// 0 restores the default. Results do not depend on it.
    pub fn set_num_threads(&mut self, count: usize) -> Result<()> {
        call!(
            ffi::lk_context_set_num_threads,
            self,
            count.try_into().unwrap_or(i32::MAX)
        )
    }

    pub(crate) fn raw(&mut self) -> ffi::Context {
        self.0
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: nothing uses the context after this.
        unsafe { ffi::lk_context_destroy(self.0) }
    }
}

/// What this build can do on this machine.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Info {
    /// The library's version.
    pub version: String,
    /// The instruction set in use, such as "avx2".
    pub simd_target: String,
    /// The threads that a new context uses.
    pub num_threads: usize,
    /// Why calls on a Metal device compute through the CPU, if its kernels failed their self-test.
    pub metal_fallback: Option<String>,
}

/// Fails if the environment variable `LOGITKIT_SIMD` names no target of this processor.
pub fn info() -> Result<Info> {
    let (mut info, mut reason) = (ptr::null(), ptr::null());
    // SAFETY: after a success the description lasts until this thread asks again.
    unsafe {
        check(ffi::lk_info(&mut info))?;
        check(ffi::lk_metal_fallback(&mut reason))?;
        Ok(Info {
            version: owned((*info).version),
            simd_target: owned((*info).simd_target),
            num_threads: (*info).num_threads as usize,
            metal_fallback: Some(owned(reason)).filter(|reason| !reason.is_empty()),
        })
    }
}
