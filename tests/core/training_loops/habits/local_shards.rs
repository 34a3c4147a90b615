//! Hand-written optimizers and kernels on local shards, and layouts chosen by hand.

use tch::{Device, Kind, Tensor};
use tch_dtensor::Placement::{self, Partial, Replicate, Shard};
use tch_dtensor::{DTensor, Mesh, Plan, Reduce, variables};

use super::{Habit, Hook, at, habit};
use crate::support::tensor;
use crate::training_loops::training::{Moment::*, Run};

pub fn all() -> Vec<Habit> {
    let mut all = vec![
        habit("sgd_on_local_shards", |_| {
            at(Gradients, |run| {
                for (_, w) in variables(&run.vs).iter().filter(|(_, w)| w.grad().defined()) {
                    // A gradient that is only zeroed stays as the last step has sharded it.
                    let placements = w.placements().filter(|_| run.zeroes_each_gradient);
                    let gradient = placements.map_or_else(|| w.grad(), |it| w.grad().redistribute(&it).unwrap());
                    let _ = tch::no_grad(|| local(w).g_sub_(&(local(&gradient) * 0.05)));
                }
            })
        }),
        habit("product_of_local_shards", |run| {
            custom_product(run, |mesh, [(x, of_x), (w, of_w)], output| {
                let (x, w) = (x.redistribute(of_x).unwrap(), w.redistribute(of_w).unwrap());
                Tensor::from_local(&local(&x).matmul(&local(&w)), mesh, output).unwrap()
            })
        })
        .needs(|it| it.parallelism.uses("dp") && it.parallelism.uses("tp")),
        habit("f16_terms_that_cancel", |_| {
            at(Updated, |run| {
                // Every product and sum is exact in the f32 that one device adds in, and the result is exact in f16.
                let column = tensor(&[200.0, 200.0, -200.0, -199.0], &[4, 1]).to_kind(Kind::Half);
                let rows = Tensor::full([2, 4], 200, (Kind::Half, Device::Cpu));
                run.keep("an f16 product", &rows.mm(&spread(run, &column, Shard(0))));
            })
        }),
        habit("view_of_attention", |_| {
            at(Updated, |run| {
                let shape = run.one_of([[2, 6, 4, 3], [2, 5, 3, 3], [1, 4, 2, 2]]);
                let part = |seed, dim| {
                    let heads = run.values(&shape, seed).transpose(1, 2);
                    spread(run, &run.one_of([heads.contiguous(), heads]), Shard(dim))
                };
                let (q, k, v) = (part(1, 2), part(2, 1), part(3, 2));
                let y = Tensor::scaled_dot_product_attention(&q, &k, &v, None::<Tensor>, 0.0, false, None, false);
                run.keep("attention's strides", &Tensor::from_slice(&y.stride()));
                let merged = run.one_of([y.shallow_clone(), y.transpose(1, 2)]);
                run.keep("attention's result", &merged.view([shape[0], -1]));
            })
        }),
        habit("write_that_resizes", |_| {
            at(Updated, |run| {
                let terms = spread(run, &run.values(&[2, 3, 5, 4], 1), Shard(0)).sum_dim_intlist(0, false, None);
                let (mut target, other) = (spread(run, &run.values(&[1], 2), Replicate), run.values(&[3, 4, 10], 3));
                let _ = target.addbmm_(&terms, &run.one_of([spread(run, &other, Shard(0)), other]));
                run.keep("the target's shape", &Tensor::from_slice(&target.size()));
                run.keep("a resized target", &target);
            })
        }),
    ];
    let in_forward = [
        habit("local_map", |run| {
            custom_product(run, |mesh, inputs, output| {
                mesh.local_map(&inputs, output, |parts| Ok(parts[0].matmul(&parts[1]))).unwrap()
            })
        }),
        habit("pointwise_kernel", |_| {
            at(Hidden, |run| {
                let result = local(&run.hidden).sin();
                let Some(mesh) = &run.mesh else { return run.hidden = result };
                // The program asked for no `Partial`, so it takes the local tensor for values and not for terms.
                let settled = |it| if matches!(it, Partial(Reduce::Sum)) { Replicate } else { it };
                let placements = Vec::from_iter(run.hidden.placements().unwrap().into_iter().map(settled));
                run.hidden = Tensor::from_local(&result, mesh, &placements).unwrap();
            })
        }),
    ];
    all.extend(in_forward.into_iter().flat_map(Habit::with_and_without_pipeline));
    all
}

fn local(tensor: &Tensor) -> Tensor {
    if tensor.mesh().is_some() { tensor.to_local().unwrap() } else { tensor.shallow_clone() }
}

/// `tensor` with this placement on the largest axis, and with its strides.
fn spread(run: &Run, tensor: &Tensor, placement: Placement) -> Tensor {
    let (Some(mesh), parallelism) = (&run.mesh, &run.program.parallelism) else { return tensor.copy() };
    let (axis, _) = parallelism.axes.iter().max_by_key(|(_, size)| size).unwrap();
    tensor.distribute(mesh, &parallelism.placements(&[(axis, placement)])).unwrap()
}

/// Multiplies two operands, each with the placements that it is to have, for a result with the last placements.
type Product = fn(&Mesh, [(&Tensor, &[Placement]); 2], &[Placement]) -> Tensor;

/// Adds a layer whose rows are sharded on `dp` and whose columns are sharded on `tp`.
fn custom_product(run: &mut Run, product: Product) -> Hook {
    let width = run.program.model.width;
    let name = format!("kernel_{}", run.vs.len());
    let w = run.vs.root().add(&name, run.values(&[width, width], 1), true);
    Box::new(move |run, moment| match (moment, &run.mesh, &run.program.parallelism) {
        (Planned, Some(mesh), on) if on.has_axis("tp") => {
            Plan::new("tp").place(&name, Shard(1)).apply(&mut run.vs, mesh).unwrap()
        }
        (Hidden, Some(mesh), on) => {
            let (rows, columns) = (on.placements(&[("dp", Shard(0))]), on.placements(&[("tp", Shard(1))]));
            let output = on.placements(&[("dp", Shard(0)), ("tp", Shard(2))]);
            run.hidden = &run.hidden + product(mesh, [(&run.hidden, &rows), (&w, &columns)], &output);
        }
        (Hidden, None, _) => run.hidden = &run.hidden + run.hidden.matmul(&w),
        _ => {}
    })
}
