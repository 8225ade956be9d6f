//! The crate's Metal launcher as a library, through which `make metal-check` runs the C++ tests.

#[path = "../src/metal/launcher.rs"]
mod launcher;

use candle_core::MetalDevice;
use candle_core::backend::BackendDevice;
use logitkit::raw::MetalLauncher;

/// The launcher of the first GPU, or null if there is none. It is never freed.
#[unsafe(no_mangle)]
pub extern "C" fn logitkit_test_launcher() -> Option<&'static MetalLauncher> {
    let gpu = Box::leak(Box::new(MetalDevice::new(0).ok()?));
    Some(Box::leak(Box::new(launcher::launcher_for(gpu))))
}
