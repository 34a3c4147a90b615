use tch::Tensor;

use crate::{Reduce, simulate};

#[test]
fn ranks_sum_along_each_axis() {
    let sums = simulate(6, |world| {
        let mesh = world.mesh(&[("dp", 2), ("tp", 3)])?;
        let t = Tensor::from_slice(&vec![world.rank() as f32; 200_001]);
        mesh.all_reduce(&t, "tp", Reduce::Sum)?;
        mesh.all_reduce(&t, "dp", Reduce::Max)?;
        let all = world.group().all_gather(&t, &[200_001; 6])?;
        Ok((f64::try_from(all.min())?, f64::try_from(all.max())?))
    });
    assert_eq!(sums.unwrap(), [(12.0, 12.0); 6]);
}
