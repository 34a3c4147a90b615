//! Ranks on a GPU, known values, and the comparison with one device.

use std::ffi::{CStr, c_void};
use std::process::Command;

use anyhow::Result;
use tch::{Device, Kind, Tensor};
use tch_dtensor::{DTensor, Launcher, Mesh, World};

pub const GPU: Device = Device::Cuda(0);

pub fn on_gpus() -> Launcher {
    Launcher::new().cuda(true)
}

/// Rank 0's result of `f` on a mesh with the axes "dp" and "tp". Its ranks are threads, on the first GPU.
pub fn on_mesh<T: Send>([dp, tp]: [usize; 2], f: impl Fn(&Mesh) -> Result<T> + Sync) -> T {
    let seeded = |world: World| {
        world.manual_seed(5);
        f(&world.mesh(&[("dp", dp), ("tp", tp)])?)
    };
    on_gpus().simulate(dp * tp, seeded).unwrap().swap_remove(0)
}

/// Irregular values between -1 and 1, in f32 on the CPU.
pub fn values(phase: usize, shape: &[i64]) -> Tensor {
    let index = Tensor::arange(shape.iter().product::<i64>(), (Kind::Double, Device::Cpu));
    (index.square() * 0.37 + phase as f64).sin().to_kind(Kind::Float).view(shape)
}

/// All of a tensor's values, in f64 on the CPU.
pub fn exact(tensor: &Tensor) -> Tensor {
    tensor.full_tensor().unwrap().detach().to(Device::Cpu).to_kind(Kind::Double)
}

/// Allows an error of `share` times the largest expected value.
#[track_caller]
pub fn assert_near(found: &Tensor, expected: &Tensor, share: f64, what: &str) {
    let (found, expected) = (exact(found), exact(expected));
    assert_eq!(found.size(), expected.size(), "{what}");
    let [error, largest] = [found - &expected, expected].map(|it| it.abs().max().double_value(&[]));
    assert!(error <= share * largest, "{what}: off by {error}, with values up to {largest}");
}

/// The address of one of the emulator's functions.
pub fn of_emulator(name: &CStr) -> *mut c_void {
    #[allow(unsafe_code)]
    // SAFETY: the name is a C string.
    let address = unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) };
    assert!(!address.is_null(), "this test needs the emulator; run scripts/check-gpu --emulated");
    address
}

/// The command that runs this thread's test again, as a program of its own.
pub fn this_test() -> Command {
    let mut program = Command::new(std::env::current_exe().unwrap());
    program.args([std::thread::current().name().unwrap(), "--exact", "--nocapture"]);
    program
}
