//! Plain tensors on a GPU are compared between ranks.

use anyhow::Result;
use tch::Tensor;
use tch_dtensor::Placement::{Replicate, Shard};
use tch_dtensor::{DTensor, Mesh};

use crate::support::{GPU, assert_near, on_gpus, values};

fn job(f: impl Fn(&Mesh, usize) -> Result<()> + Sync) -> Result<Vec<()>, String> {
    on_gpus().simulate(2, |world| f(&world.mesh(&[("a", 2)])?, world.rank())).map_err(|error| error.to_string())
}

#[test]
fn a_ranks_own_shuffle_is_noticed_however_it_reaches_sharded_work() {
    type Use = fn(&Mesh, &Tensor) -> Result<Tensor>;
    let uses: [Use; 4] = [
        |mesh, x| Ok(mesh.shard_batch(x, "a")?),
        |mesh, x| Ok(x.f_mm(&values(1, &[8, 4]).distribute(mesh, &[Shard(1)])?)?),
        |mesh, x| {
            let normed = (x * values(1, &[8]).distribute(mesh, &[Replicate])?).tanh();
            Ok((&normed + normed.sin()).f_mm(&values(1, &[8, 4]).distribute(mesh, &[Shard(1)])?)?)
        },
        |mesh, x| Ok(mesh.shard_batch(&(x * values(1, &[8]).distribute(mesh, &[Replicate])?), "a")?),
    ];
    for (index, read) in uses.into_iter().enumerate() {
        let error = job(|mesh, rank| {
            Ok(read(mesh, &values(0, &[600, 8]).roll(rank as i64, 0).to(GPU))?.full_tensor().map(drop)?)
        });
        assert!(
            error.as_ref().is_err_and(|it| it.contains("different plain tensors of shape [600, 8]")),
            "{index}: {error:?}"
        );
    }
}

#[test]
fn ranks_may_round_differently_and_evaluate_their_own_batches() {
    let ran = job(|mesh, rank| {
        let w = values(1, &[8, 4]).distribute(mesh, &[Replicate])?;
        for step in 0..3 {
            for own in 0..=rank {
                let x = values(10 * rank + own, &[6, 8]);
                assert_near(&x.to(GPU).mm(&w), &x.mm(&values(1, &[8, 4])), 1e-2, "a rank's own");
            }
            let x = values(step, &[6, 8]);
            let shared = (&x * (1.0 + 2e-7 * rank as f64)).to(GPU).mm(&w);
            assert_near(
                &mesh.shard_batch(&shared, "a")?.sum(None),
                &x.mm(&values(1, &[8, 4])).sum(None),
                1e-2,
                "a shared batch",
            );
        }
        Ok(())
    });
    ran.unwrap();
}
