//! Teaches a policy to count, by REINFORCE: `cargo run --example reinforce`. A tensor-parallel copy samples, a fully
//! sharded copy learns, and the new weights are copied back.

use tch::nn::{self, Module};
use tch::{Kind, Reduction, Tensor};
use tch_dtensor::{DTensor, LossOptions, Mesh, Plan, Result, World, optim};
use tch_dtensor::{copy_variables, deferred, linear_cross_entropy};

const VOCABULARY: i64 = 16;

/// The variables under `plan`, the layers that make a token's hidden state, and the head's weight.
fn policy(plan: Plan, mesh: &Mesh) -> Result<(nn::VarStore, impl Module + use<>, Tensor)> {
    let mut vs = nn::VarStore::new(mesh.device());
    let (body, head) = deferred(|| {
        let body = nn::seq()
            .add(nn::embedding(vs.root() / "embed", VOCABULARY, 32, Default::default()))
            .add(nn::linear(vs.root() / "up", 32, 64, Default::default()))
            .add_fn(Tensor::relu)
            .add(nn::linear(vs.root() / "down", 64, 32, Default::default()));
        (body, (vs.root() / "head").zeros("weight", &[VOCABULARY, 32]))
    });
    // In f32, the rounding of another mesh would now and then tip a draw.
    vs.double();
    plan.apply(&mut vs, mesh)?;
    Ok((vs, body, head))
}

/// The mean reward of each step.
pub fn train(world: &World, steps: usize) -> Result<Vec<f64>> {
    world.manual_seed(0);
    let (tp, dp) = (world.mesh(&[("tp", world.size())])?, world.mesh(&[("dp", world.size())])?);
    let (mut sampler, sampler_body, sampler_head) =
        policy(Plan::new("tp").colwise("up").rowwise("down").colwise("head"), &tp)?;
    let (learner, body, head) = policy(Plan::new("dp").fully_shard("*"), &dp)?;
    let mut optimizer = optim::AdamW::new(&learner, Default::default(), 1e-2)?;
    let mut rewards = Vec::new();
    for _ in 0..steps {
        copy_variables(&learner, &mut sampler)?;
        let mut tokens = vec![Tensor::arange(VOCABULARY, (Kind::Int64, tp.device())).repeat(4).unsqueeze(1)];
        for last in 0..4 {
            let logits = tch::no_grad(|| sampler_body.forward(&tokens[last].squeeze_dim(1)).matmul(&sampler_head.tr()));
            tokens.push(logits.softmax(-1, None).multinomial(1, false).full_tensor()?);
        }
        let tokens = dp.shard_batch(&Tensor::cat(&tokens, 1), "dp")?;
        let (seen, chosen) = (tokens.narrow(1, 0, 4), tokens.narrow(1, 1, 4));
        let reward = chosen.eq_tensor(&(&seen + 1).remainder(VOCABULARY)).to_kind(Kind::Double);
        let per_token = LossOptions::default().reduction(Reduction::None);
        let log_probabilities = -linear_cross_entropy(&body.forward(&seen), &head, None, &chosen, &per_token)?;
        optimizer.backward_step(&-(log_probabilities * (&reward - reward.mean(None))).mean(None))?;
        rewards.push(f64::try_from(reward.mean(None))?);
    }
    Ok(rewards)
}

fn main() -> Result<()> {
    tch_dtensor::launch(2, |world| {
        let rewards = train(&world, 41)?;
        if world.rank() == 0 {
            rewards.iter().enumerate().step_by(5).for_each(|(step, it)| println!("step {step:2}  reward {it:.3}"));
        }
        Ok(())
    })
}
