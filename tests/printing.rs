//! A panic while tch prints spoils printing for the whole process, so this test has one to itself.

use tch::Tensor;
use tch_dtensor::{DTensor, Placement, simulate};

#[test]
fn printing_a_sharded_tensor_names_full_tensor_and_does_not_wait_for_the_other_ranks() {
    let result = simulate(2, |world| {
        let x = Tensor::from_slice(&[1.5f32, 2.5]).distribute(&world.mesh(&[("tp", 2)])?, &[Placement::Shard(0)])?;
        let full = x.full_tensor()?;
        assert!(format!("{full}").contains("2.5"));
        world.barrier()?;
        let text = if world.rank() == 0 { format!("{x}") } else { String::new() };
        world.barrier()?;
        Ok(text)
    });
    let message = result.unwrap_err().to_string();
    assert!(message.contains("[2@tp]") && message.contains("full_tensor()"), "{message}");
}
