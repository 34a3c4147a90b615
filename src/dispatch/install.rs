//! Plugs into libtorch's dispatcher.

use once_cell::sync::OnceCell;

use super::fake::FakeKernels;
use super::fast_path::FastPaths;
use super::keys::{High, Last, Low, Top};
use crate::parallel::recompute::Packed;
use crate::{Error, Result, ffi, ops};

/// It must have run before the first wrapper is made.
pub(crate) fn install() -> Result<()> {
    static INSTALLED: OnceCell<()> = OnceCell::new();
    let install = || {
        match std::env::var("TCH_DTENSOR_ALLOCATOR").unwrap_or_default().trim() {
            "" | "1" => ffi::reuse_large_blocks(),
            "0" => {}
            other => return Err(Error::Job(format!("TCH_DTENSOR_ALLOCATOR is {other:?}, but must be 0 or 1"))),
        }
        install_faster_kernels()?;
        ffi::install::<Low, High, Top>(&ops::overridden())?;
        ffi::install_unboxed::<FastPaths>(ops::with_fast_paths())
    };
    INSTALLED.get_or_try_init(install).copied()
}

/// The part of [`install`] that plain tensors gain from too.
pub(crate) fn install_faster_kernels() -> Result<()> {
    static INSTALLED: OnceCell<()> = OnceCell::new();
    let install = || ffi::install_last::<Last>(&ops::with_faster_kernels(), ops::fewest_elements()?);
    INSTALLED.get_or_try_init(install).copied()
}

/// As [`install`], and has autograd ask before it saves a tensor.
pub(crate) fn install_recomputation() -> Result<()> {
    static INSTALLED: OnceCell<()> = OnceCell::new();
    INSTALLED.get_or_try_init(|| install().and_then(|()| ffi::install_saver::<Packed>())).copied()
}

/// As [`install`], and lets a thread skip libtorch's kernels.
pub(crate) fn install_fake_mode() -> Result<()> {
    static INSTALLED: OnceCell<()> = OnceCell::new();
    INSTALLED.get_or_try_init(|| install().and_then(|()| ffi::install_fake::<FakeKernels>())).copied()
}

/// Has ops on plain tensors [wait](super::reads) before they give the host a GPU's values.
pub(crate) fn install_read_guard() -> Result<()> {
    static INSTALLED: OnceCell<()> = OnceCell::new();
    INSTALLED.get_or_try_init(|| ffi::install_last::<Last>(&ops::reading_to_host(), ops::fewest_elements()?)).copied()
}
