//! The example that samples from one copy of a policy and trains another.

#[path = "../../examples/reinforce.rs"]
#[expect(dead_code, reason = "its `main`")]
mod example;

#[test]
fn the_reward_rises_alike_on_every_mesh() -> anyhow::Result<()> {
    let rewards = |ranks| tch_dtensor::simulate(ranks, |world| Ok(example::train(&world, 25)?));
    let alone = rewards(1)?.remove(0);
    // Guessing earns a sixteenth.
    assert!(alone[0] < 0.15 && alone[24] > 0.8, "{alone:?}");
    for ranks in [2, 3] {
        assert_eq!(rewards(ranks)?, vec![alone.clone(); ranks]);
    }
    Ok(())
}
