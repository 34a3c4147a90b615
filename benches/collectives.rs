//! An in-place f32 sum over two processes.

mod support;

use tch::{Device, Kind, Tensor};
use tch_dtensor::Reduce;

fn main() -> anyhow::Result<()> {
    support::run(2, |world, bench| {
        let mesh = world.mesh(&[("tp", 2)])?;
        for (label, floats) in [("16B", 4), ("256KiB", 1 << 16), ("16MiB", 1 << 22)] {
            let buffer = Tensor::zeros([floats], (Kind::Float, Device::Cpu));
            bench.time(&format!("all_reduce/{label}"), || mesh.all_reduce(&buffer, "tp", Reduce::Sum).unwrap());
        }
        Ok(())
    })
}
