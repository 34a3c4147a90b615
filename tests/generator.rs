//! tch's generator belongs to the whole process, so a test of its state has a program of its own.

use tch::kind::FLOAT_CPU;
use tch::{Device, Kind, Tensor, nn};
use tch_dtensor::{Plan, Workload, simulate};

#[test]
fn watching_a_step_draws_nothing() {
    let next = |watches: bool| {
        let rank = |world: tch_dtensor::World| {
            let (mesh, vs) = (world.mesh(&[("tp", 1)])?, nn::VarStore::new(Device::Cpu));
            let weight = vs.root().ones("weight", &[8, 8]);
            let loss = || {
                let y = Tensor::randn([4, 8], FLOAT_CPU).mm(&weight).dropout(0.5, true);
                let y = y.exp().internal_standard_gamma() + y.softmax(1, None).multinomial(8, true) + y.exp().poisson();
                (y.rand_like() * y + Tensor::randperm(8, FLOAT_CPU) + Tensor::randint(3, [8], FLOAT_CPU)).sum(None)
            };
            tch::manual_seed(1);
            let seeded_model = |root: &nn::Path| {
                tch::manual_seed(2);
                let weight = root.ones("weight", &[8]);
                move |batch: &[Tensor]| (&batch[0] * &weight).sum(None)
            };
            if watches {
                let _ = Plan::auto("tp", &vs, &mesh, loss)?;
                let _ = Workload::new(&[(&[2, 8], Kind::Float)], seeded_model).plan("tp", 2)?;
            }
            Ok(f64::try_from(Tensor::rand([], FLOAT_CPU))?)
        };
        simulate(1, rank).unwrap()
    };
    assert_eq!(next(true), next(false));
}
