//! Habits that draw random DTensors. Their numbers are compared with one rank's, so each asserts what one device shows.

use tch::{Device, Tensor, nn};
use tch_dtensor::{Plan, checkpoint};

use super::{Habit, Hook, habit};
use crate::support::flat;
use crate::training_loops::training::{Moment, Moment::*, Run};

pub fn all() -> Vec<Habit> {
    let all = [
        habit("dropout", |run| {
            seeded(run, |run, moment| {
                if moment == Hidden {
                    run.hidden = run.hidden.dropout(0.25, true);
                }
            })
        }),
        habit("recomputed_dropout", |run| {
            seeded(run, |run, moment| {
                if moment == Embedded {
                    let layer = || run.hidden.dropout(0.25, true).sin();
                    // The reference has one rank, and does not recompute.
                    run.hidden = if run.program.parallelism.ranks() > 1 { run.recompute(layer) } else { layer() };
                }
            })
        }),
        habit("reseeded_world", |run| reseeded(run, |run| run.world.unwrap().manual_seed(7))),
        habit("reseeded_tch", |run| reseeded(run, |_| tch::manual_seed(7))),
        habit("teacher_loaded_in_each_step", teacher_loaded_in_each_step),
    ];
    all.map(|habit| Habit { draws: true, ..habit }).into()
}

fn seeded(run: &Run, hook: impl FnMut(&mut Run, Moment) + 'static) -> Hook {
    run.world.unwrap().manual_seed(run.program.seed);
    Box::new(hook)
}

fn noise(run: &Run) -> Tensor {
    run.variable("embed.weight").detach().randn_like()
}

fn reseeded(run: &Run, reseed: fn(&Run)) -> Hook {
    seeded(run, move |run, moment| {
        if moment == Updated {
            let [first, second] = [(); 2].map(|()| {
                reseed(run);
                noise(run)
            });
            let third = noise(run);
            assert!(flat(&first) == flat(&second), "one seed gave two different draws");
            assert!(flat(&second) != flat(&third), "two draws in a row are equal");
            run.keep("a reseeded draw", &first);
        }
    })
}

fn teacher_loaded_in_each_step(run: &mut Run) -> Hook {
    let (mut teacher, folder) = (nn::VarStore::new(Device::Cpu), run.folder.join("teacher"));
    let weight = teacher.root().add("weight", run.values(&[5, 3], 1), false);
    let axis = run.program.parallelism.axes[0].0;
    Plan::new(axis).fully_shard("*").apply(&mut teacher, run.mesh.as_ref().unwrap()).unwrap();
    seeded(run, move |run, moment| match moment {
        Planned => checkpoint::save(&folder, &teacher, None, 0).unwrap(),
        Gradients => {
            let [first, second] = [(); 2].map(|()| {
                checkpoint::load(&folder, &mut teacher, None).unwrap();
                &weight + weight.randn_like()
            });
            assert!(flat(&first) != flat(&second), "the noise repeats after each load");
            run.keep("a noisy teacher", &second);
        }
        _ => {}
    })
}
