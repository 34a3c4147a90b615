//! Trains a small classifier whose weights are split over two processes: `cargo run --example quickstart`.

use tch::nn::{self, Module, OptimizerConfig};
use tch::{Kind, Tensor};
use tch_dtensor::{DTensor, Plan, launch};

/// Ordinary tch, which knows nothing of sharding.
fn classifier(root: &nn::Path) -> impl Module + use<> {
    nn::seq()
        .add(nn::linear(root / "up", 16, 128, Default::default()))
        .add_fn(Tensor::relu)
        .add(nn::linear(root / "down", 128, 32, Default::default()))
        .add_fn(Tensor::relu)
        .add(nn::linear(root / "head", 32, 16, Default::default()))
}

fn main() -> tch_dtensor::Result<()> {
    launch(2, |world| {
        world.manual_seed(0);
        let mesh = world.mesh(&[("tp", world.size())])?;
        let mut vs = nn::VarStore::new(mesh.device());
        let model = classifier(&vs.root());
        Plan::new("tp").colwise("up").rowwise("down").colwise("head").apply(&mut vs, &mesh)?;
        let mut optimizer = nn::AdamW::default().build(&vs, 3e-3)?;

        for step in 0..=300 {
            // The ranks share a seed, so they draw the same batch. The task is to find the greatest of 16 numbers.
            let x = Tensor::randn([256, 16], (Kind::Float, mesh.device()));
            let logits = model.forward(&x);
            let loss = logits.cross_entropy_for_logits(&x.argmax(1, false));
            optimizer.backward_step(&loss);
            if world.rank() == 0 && step % 50 == 0 {
                println!("step {step:3}  logits {}  loss {:.3}", logits.describe(), f64::try_from(&loss)?);
            }
        }
        Ok(())
    })
}
