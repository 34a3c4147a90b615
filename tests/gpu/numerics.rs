//! Random values, rounding and scopes on a GPU.

use anyhow::Result;
use tch::nn::{self, VarStore};
use tch::{Device, Kind, Reduction, Tensor};
use tch_dtensor::Placement::{Blocks, Replicate, Shard};
use tch_dtensor::optim::{AdamW, Muon, Optimizer, Sgd, State, Update};
use tch_dtensor::{DTensor, Launcher, LossOptions, Plan, World, checkpoint, linear_cross_entropy, no_gather};

use crate::support::{GPU, assert_near, exact, on_gpus, on_mesh, values};

#[test]
fn random_values_are_the_cpus_on_any_mesh() -> Result<()> {
    let draws: [fn(&mut Tensor) -> Tensor; 9] = [
        |x| x.uniform_(-2.0, 3.0),
        |x| x.normal_(1.0, 2.0),
        |x| x.exponential_(0.5),
        |x| x.bernoulli_float_(0.3),
        |x| x.rand_like().bernoulli(),
        |x| x.ones_like().dropout(0.4, true),
        |x| x.to_kind(Kind::BFloat16).uniform_(0.0, 1.0),
        |x| x.to_kind(Kind::Int64).random_from_(-(1 << 50), 1 << 51),
        |x| x.random_from_(-(1 << 30), 1 << 31),
    ];
    let drawn = |world: World, sizes: [usize; 2]| -> Result<Vec<Tensor>> {
        let mesh = world.mesh(&[("dp", sizes[0]), ("tp", sizes[1])])?;
        let placements = [Shard(0), Blocks { dim: 1, outer: 3, extent: 4 }];
        world.manual_seed(11);
        let mut all = Vec::new();
        // Dropout draws four values at once, where a shard's rows allow that.
        for shape in [&[5, 12, 7][..], &[5, 12, 8], &[5, 48], &[5, 12]] {
            let mut x = Tensor::zeros(shape, (Kind::Float, Device::Cpu)).distribute(&mesh, &placements)?;
            all.extend(draws.iter().map(|draw| exact(&draw(&mut x))));
        }
        Ok(all)
    };
    let expected = Launcher::new().cuda(false).simulate(1, |world| drawn(world, [1, 1]))?.remove(0);
    for sizes in [[1, 1], [2, 3]] {
        let found = on_gpus().simulate(sizes[0] * sizes[1], |world| drawn(world, sizes))?.remove(0);
        for (index, (found, expected)) in found.iter().zip(&expected).enumerate() {
            assert_near(found, expected, 1e-6, &format!("draw {index} on {sizes:?}"));
        }
    }
    Ok(())
}

#[test]
fn a_draw_in_several_pieces_is_the_cpus_too() -> Result<()> {
    let [on_cpu, on_gpu] = [false, true].map(|cuda| {
        let drawn = Launcher::new().cuda(cuda).simulate(1, |world| {
            let zeros = Tensor::zeros([1, 3, 3_000_000], (Kind::Bool, Device::Cpu));
            let mut coins = zeros.distribute(&world.mesh(&[("tp", 1)])?, &[Shard(2)])?;
            world.manual_seed(11);
            Ok(coins.bernoulli_float_(0.5).full_tensor()?.to(Device::Cpu))
        });
        drawn.unwrap().remove(0)
    });
    assert!(on_gpu.equal(&on_cpu) && !on_cpu.get(0).get(0).equal(&on_cpu.get(0).get(2)));
    Ok(())
}

#[test]
fn a_bf16_embeddings_gradient_is_rounded_once() {
    for (sizes, placements) in [([1, 2], [Replicate, Shard(0)]), ([2, 2], [Shard(1), Shard(0)])] {
        let gradient = on_mesh(sizes, |mesh| {
            let table = Tensor::zeros([4, 8], (Kind::BFloat16, GPU)).distribute(mesh, &placements)?;
            let (table, tokens) = (table.set_requires_grad(true), Tensor::ones([2000], (Kind::Int64, GPU)));
            Tensor::embedding(&table, &tokens, -1, false, false).sum(None).backward();
            Ok(exact(&table.grad()))
        });
        let expected = Tensor::from_slice(&[0.0, 2000.0, 0.0, 0.0]).view([4, 1]).expand([4, 8], false);
        assert_near(&gradient, &expected, 0.0, &format!("{placements:?}"));
    }
}

#[test]
fn under_autocast_the_losses_are_f32_and_those_of_one_gpu() {
    let target = || Tensor::arange(6, (Kind::Int64, GPU));
    let logits = |x: &[Tensor; 2]| x[0].linear::<Tensor>(&x[1], None);
    type Loss<'a> = &'a (dyn Fn(&[Tensor; 2]) -> Tensor + Sync);
    let losses: [Loss; 3] = [
        &|x| logits(x).cross_entropy_loss::<Tensor>(&target(), None, Reduction::Mean, -100, 0.0),
        &|x| logits(x).cross_entropy_for_logits(&target()),
        &|x| linear_cross_entropy(&x[0], &x[1], None, &target(), &LossOptions::default()).unwrap(),
    ];
    let run = |loss: &dyn Fn(&[Tensor; 2]) -> Tensor, operands: [Tensor; 2]| {
        let operands = operands.map(|it| it.set_requires_grad(true));
        let loss = tch::autocast(true, || loss(&operands));
        loss.backward();
        assert_eq!([loss.kind(), operands[1].grad().kind()], [Kind::Float; 2]);
        [loss, operands[0].grad(), operands[1].grad()].map(|it| exact(&it))
    };
    let operands = || [values(0, &[6, 8]).to(GPU), values(1, &[9, 8]).to(GPU)];
    let expected = run(losses[0], operands());
    for (index, loss) in losses.into_iter().enumerate() {
        let found = on_mesh([2, 2], |mesh| {
            let [hidden, weight] = operands();
            Ok(run(loss, [mesh.shard_batch(&hidden, "dp")?.detach(), weight.distribute(mesh, &[Replicate, Shard(0)])?]))
        });
        found.iter().zip(&expected).for_each(|(a, b)| assert_near(a, b, 3e-3, &format!("loss {index}")));
    }
}

#[test]
fn check_mode_allows_the_drift_of_atomics_and_no_more() {
    let job = |drift: f64| {
        on_gpus().check(true).simulate(2, |world| {
            let mesh = world.mesh(&[("tp", 2)])?;
            let (x, weight) = (values(0, &[4, 6]).distribute(&mesh, &[Shard(0)])?, values(1, &[6, 3]).to(GPU));
            let _ = x.f_mm(&(weight * (1.0 + drift * world.rank() as f64)))?;
            Ok(())
        })
    };
    job(1e-6).unwrap();
    assert!(job(1e-2).unwrap_err().to_string().contains("other values"));
}

#[test]
fn backward_stays_on_its_ranks_thread_and_in_its_scopes() {
    on_mesh([1, 2], |mesh| {
        let x = values(0, &[4, 4]).distribute(mesh, &[Replicate, Shard(0)])?.set_requires_grad(true);
        // Both passes gather for the flip.
        let loss = (x.flip(0) * &x).sum(None);
        let refused = no_gather(|| loss.f_backward()).unwrap_err();
        assert!(refused.to_string().contains("no_gather"), "{refused}");
        Ok(())
    });
}

/// Trains with each optimizer, once on the GPU and once offloaded. Halfway each run goes on from the other's checkpoint.
pub fn offloaded_and_not(world: &World) -> Result<()> {
    let mesh = world.mesh(&[("dp", world.size())])?;
    let folder = tempfile::tempdir()?;
    // All ranks use the first one's.
    let path = Tensor::from_slice(folder.path().to_str().unwrap().as_bytes()).distribute(&mesh, &[Replicate])?;
    let path = String::from_utf8(Vec::try_from(path.full_tensor()?.to(Device::Cpu))?)?;
    type Build = fn(&VarStore) -> tch_dtensor::Result<Box<dyn Optimizer>>;
    let builds: [Build; 3] = [
        |vs| Ok(Box::new(AdamW::new(vs, Default::default(), 0.05)?)),
        |vs| Ok(Box::new(Sgd::new(vs, nn::Sgd { momentum: 0.9, ..Default::default() }, 0.05)?)),
        |vs| Ok(Box::new(Muon::new(vs, Default::default(), 0.05)?)),
    ];
    for (index, build) in builds.into_iter().enumerate() {
        let mut runs = Vec::new();
        for offloads in [false, true] {
            let mut vs = VarStore::new(world.device());
            let weight = vs.root().var_copy("weight", &values(0, &[6, 4]));
            Plan::new("dp").apply(&mut vs, &mesh)?;
            let mut optimizer = build(&vs)?;
            if offloads {
                optimizer.offload();
            }
            runs.push((vs, weight, optimizer));
        }
        for (step, factor) in [1.0, f64::NAN, 1.0, 1.0, 1.0].into_iter().enumerate() {
            let batch = mesh.shard_batch(&values(step, &[4, 6]), "dp")?.to(world.device());
            for (run, (vs, weight, optimizer)) in runs.iter_mut().enumerate() {
                optimizer.backward_step_clip_norm(&(batch.mm(weight).sin().sum(None) * factor), 1.0)?;
                if step == 2 {
                    checkpoint::save(format!("{path}/{index}-{run}"), vs, Some(&**optimizer), 3)?;
                }
            }
            for (run, (vs, _, optimizer)) in runs.iter_mut().enumerate().filter(|_| step == 2) {
                checkpoint::load(format!("{path}/{index}-{}", 1 - run), vs, Some(&mut **optimizer))?;
            }
            // Muon orthogonalizes in bf16.
            assert_near(&runs[1].1, &runs[0].1, if index == 2 { 1e-2 } else { 1e-5 }, &format!("{index} at {step}"));
            if !factor.is_nan() && step != 2 {
                assert_near(&runs[1].1.grad(), &runs[0].1.grad(), 1e-2, "the clipped gradient");
            }
        }
    }
    Ok(world.barrier()?)
}

#[test]
fn an_offloaded_optimizer_gets_the_same_numbers_and_checkpoints() {
    on_gpus().simulate(1, |world| offloaded_and_not(&world)).unwrap();
}

#[test]
fn an_offloaded_optimizer_of_plain_variables_has_nothing_on_the_gpu() -> Result<()> {
    struct Probe(State);
    impl Optimizer for Probe {
        fn state(&self) -> &State {
            &self.0
        }
        fn state_mut(&mut self) -> &mut State {
            &mut self.0
        }
        fn buffers(&self, _: &str, _: &Tensor) -> &[&str] {
            &["sum"]
        }
        fn update(&self, update: &mut Update) -> tch_dtensor::Result<()> {
            assert!([&update.weight, &update.gradient, &update.buffers[0]].iter().all(|it| it.device() == Device::Cpu));
            update.buffers[0] += &update.gradient;
            update.weight -= &update.buffers[0];
            Ok(())
        }
    }
    let vs = VarStore::new(GPU);
    let (weight, mut probe) = (vs.root().zeros("weight", &[2]), Probe(State::new("Probe", &vs, 1.0, 0.0)?));
    probe.offload();
    (0..2).try_for_each(|_| probe.backward_step(&weight.sum(None)))?;
    assert_eq!((weight.device(), weight.double_value(&[0])), (GPU, -3.0));
    Ok(())
}
