//! One conformance suite for every back end. Expected values come from plain tch.

use std::time::Duration;

use anyhow::ensure;
use tch::Kind::{self, *};
use tch::{Cuda, Device, Tensor};

use super::call::INTERNAL;
use super::group::Group;
use crate::CollectiveKind::{AllGather, ReduceScatter};
use crate::trace::{Label, Name};
use crate::{Launcher, Reduce, World, launch, simulate};

const FLOAT8: [Kind; 4] = [Float8e5m2, Float8e4m3fn, Float8e5m2fnuz, Float8e4m3fnuz];
const REAL: [Kind; 10] = [Bool, Uint8, Int8, Int16, Int, Int64, Half, BFloat16, Float, Double];
const COMPLEX: [Kind; 3] = [ComplexHalf, ComplexFloat, ComplexDouble];
const OPS: [Reduce; 3] = [Reduce::Sum, Reduce::Max, Reduce::Min];

fn c10d() -> Launcher {
    Launcher::new().force_c10d(true).timeout(Duration::from_secs(120))
}

/// What `member` holds: small integers, whose sums are exact in any order, with a NaN among the floats.
fn values(member: usize, len: usize, dtype: Kind) -> Tensor {
    let index = Tensor::arange(len as i64, (Double, Device::Cpu));
    let values: Tensor = (index * (2 * member + 3) as f64 + member as f64).remainder(11) - 3;
    if len > member + 1 && !REAL[..6].contains(&dtype) {
        let _ = values.get(member as i64 + 1).fill_(f64::NAN);
    }
    match dtype {
        Bool => values.gt(4),
        Uint8 => values.abs().to_kind(dtype),
        _ if COMPLEX.contains(&dtype) => Tensor::complex(&values, &values.roll([1], [0])).to_kind(dtype),
        _ => values.to_kind(dtype),
    }
}

/// The same values in every second element of a larger buffer.
fn strided(t: &Tensor) -> Tensor {
    let mut view = Tensor::empty([t.size()[0], 2], (t.kind(), t.device())).select(1, 1);
    view.copy_(t);
    view
}

/// A wide real tensor that plain tch can reduce and compare.
fn wide(t: &Tensor) -> Tensor {
    let t = t.to(Device::Cpu);
    if t.is_complex() { t.to_kind(ComplexDouble).view_as_real() } else { t.to_kind(Double) }
}

fn reduced(parts: impl Iterator<Item = Tensor>, op: Reduce) -> Tensor {
    let parts: Vec<Tensor> = parts.collect();
    let all = Tensor::stack(&parts.iter().map(wide).collect::<Vec<_>>(), 0);
    let result = match op {
        Reduce::Sum => all.sum_dim_intlist(0, false, None),
        Reduce::Max => all.amax(0, false),
        Reduce::Min => all.amin(0, false),
    };
    if parts[0].is_complex() { result.view_as_complex() } else { result }.to_kind(parts[0].kind())
}

fn same(got: &Tensor, expected: &Tensor, case: &str) -> anyhow::Result<()> {
    ensure!((got.size(), got.kind()) == (expected.size(), expected.kind()), "{case}: {got:?} for {expected:?}");
    ensure!(wide(got).allclose(&wide(expected), 0.0, 0.0, true), "{case}: {:?} for {:?}", wide(got), wide(expected));
    Ok(())
}

/// Runs each collective once, on parts of these sizes.
fn conform(world: &World, dtype: Kind, counts: &[usize], layout: fn(&Tensor) -> Tensor) -> anyhow::Result<()> {
    let (group, layout) = (world.group(), |t: &Tensor| layout(&t.to(world.device())));
    let (n, me, total) = (group.size(), group.index, counts.iter().sum());
    let case = |name: &str| format!("{name} of {dtype:?} in {counts:?}");
    let of = |member, len| values(member, len, dtype);
    let part = |t: Tensor, counts: &[usize]| t.narrow(0, counts[..me].iter().sum::<usize>() as i64, counts[me] as i64);

    for op in OPS.into_iter().filter(|&op| op == Reduce::Sum || !COMPLEX.contains(&dtype)) {
        let (expected, t) = (reduced((0..n).map(|member| of(member, total)), op), layout(&of(me, total)));
        let scattered = group.reduce_scatter(INTERNAL, &t, counts, op)?;
        same(&scattered, &part(expected.shallow_clone(), counts), &case(&format!("reduce_scatter({op:?})")))?;
        same(&t, &of(me, total), &case("the input of reduce_scatter"))?;
        group.all_reduce(INTERNAL, &t, op)?;
        same(&t, &expected, &case(&format!("all_reduce({op:?})")))?;
    }

    let parts: Vec<Tensor> = (0..n).map(|member| of(member, counts[member])).collect();
    same(&group.all_gather(INTERNAL, &layout(&parts[me]), counts)?, &Tensor::cat(&parts, 0), &case("all_gather"))?;

    let sent_by = |member: usize| (0..n).map(|to| counts[(member + to) % n]).collect::<Vec<_>>();
    let parts: Vec<Tensor> = (0..n).map(|member| part(of(member, total), &sent_by(member))).collect();
    let receive: Vec<usize> = parts.iter().map(Tensor::numel).collect();
    let exchanged = group.all_to_all(INTERNAL, &layout(&of(me, total)), &sent_by(me), &receive)?;
    same(&exchanged, &Tensor::cat(&parts, 0), &case("all_to_all"))?;

    // Each member sends to the last.
    for (from, &count) in counts[..n - 1].iter().enumerate() {
        let received = group.send_between(INTERNAL, &layout(&of(me, count)), &[count as i64], [from, n - 1])?;
        ensure!(received.is_some() == (me == n - 1), "{}", case("who gets a message"));
        if let Some(received) = received {
            same(&received, &of(from, count), &case("send_between"))?;
        }
    }

    // Coalesced collectives. An all-gather's tensors may differ in dtype. Another collective runs while they are in
    // flight.
    let reversed = Vec::from_iter(counts.iter().rev().copied());
    let gathers = [(dtype, counts), (Int16, &reversed[..])];
    let given = |member, (dtype, counts): (Kind, &[usize])| values(member, counts[member], dtype);
    let gathering =
        group.start(INTERNAL, AllGather, gathers.map(|it| (layout(&given(me, it)), it.1.into())).into(), false)?;
    let scatters = [counts, &reversed[..]];
    let scattering =
        group.start(INTERNAL, ReduceScatter, scatters.map(|it| (layout(&of(me, total)), it.into())).into(), false)?;
    let sum = reduced((0..n).map(|member| of(member, total)), Reduce::Sum);
    let sums = [(); 3].map(|()| layout(&of(me, total)));
    group.sum_coalesced(INTERNAL, &sums)?;
    for got in &sums {
        same(got, &sum, &case("sum_coalesced"))?;
    }
    for (got, item) in group.finish(gathering)?.iter().zip(gathers) {
        same(
            got,
            &Tensor::cat(&Vec::from_iter((0..n).map(|member| given(member, item))), 0),
            &case("several gathers"),
        )?;
    }
    for (got, counts) in group.finish(scattering)?.iter().zip(scatters) {
        same(got, &part(sum.shallow_clone(), counts), &case("several reduce-scatters"))?;
    }

    let t = layout(&of(me, total));
    group.broadcast(INTERNAL, &t, n - 1)?;
    same(&t, &of(n - 1, total), &case("broadcast"))?;
    Ok(group.barrier(INTERNAL)?)
}

fn numerics(group: &Group, device: Device) -> anyhow::Result<()> {
    let (n, me) = (group.size(), group.index);
    for len in [5, 100_000] {
        // Rounding makes these sums depend on their order.
        let t = (Tensor::arange(len, (Float, device)) + me as f64).sin() * 1e3f64.powi(me as i32 % 2);
        group.all_reduce(INTERNAL, &t, Reduce::Sum)?;
        group.check_equal("", &t.to(Device::Cpu), "the sum")?;
        // In bf16, 256 + 1 is 256 again. NCCL does round after each term, so this stays on the CPU.
        let addend = |member| Tensor::full([len], if member == 0 { 256 } else { 1 }, (BFloat16, Device::Cpu));
        let t = addend(me);
        group.all_reduce(INTERNAL, &t, Reduce::Sum)?;
        same(&t, &reduced((0..n).map(addend), Reduce::Sum), "a bf16 sum")?;
    }
    Ok(())
}

fn unusual_tensors(group: &Group, device: Device) -> anyhow::Result<()> {
    let (n, me) = (group.size(), group.index);
    let views: [fn(Tensor) -> Tensor; 6] = [
        |t| t.get(0),
        |t| t.narrow(0, 7, 3),
        |t| t.view([3, 4]).tr(),
        |t| t.view([3, 4]).narrow(0, 1, 1).select(1, 2),
        |t| t.view([1, 12]).expand([3, 12], false),
        |t| t.to_kind(ComplexFloat).g_mul(&Tensor::complex(&Tensor::from(1f32), &Tensor::from(2f32))).conj(),
    ];
    for (i, view) in views.into_iter().enumerate() {
        let of = |member| view(values(member, 12, Int).to_kind(Float).to(device));
        let parts: Vec<Tensor> = (0..n).map(|member| of(member).resolve_conj().flatten(0, -1)).collect();
        let t = of(me);
        same(
            &group.all_gather(INTERNAL, &t, &vec![t.numel(); n])?,
            &Tensor::cat(&parts, 0),
            &format!("gathering view {i}"),
        )?;
        group.all_reduce(INTERNAL, &t, Reduce::Sum)?;
        let expected = reduced((0..n).map(|member| of(member).resolve_conj()), Reduce::Sum);
        same(&t.resolve_conj(), &expected, &format!("summing view {i}"))?;
    }
    // Backward fails if a tensor that it saved has a new version.
    for leaf in [Tensor::ones([2, 3], (Float, device)), Tensor::ones([2, 3], (Half, device)).tr()] {
        let leaf = leaf.set_requires_grad(true);
        let loss = leaf.square().sum(None);
        group.all_reduce(INTERNAL, &leaf, Reduce::Max)?;
        group.broadcast(INTERNAL, &leaf, 0)?;
        ensure!(!group.all_gather(INTERNAL, &leaf, &vec![6; n])?.requires_grad());
        loss.f_backward()?;
    }
    Ok(())
}

fn conformance(world: World) -> anyhow::Result<()> {
    let (group, n) = (world.group(), world.size());
    let counts = |of: fn(usize) -> usize| (0..n).map(of).collect::<Vec<_>>();
    for dtype in REAL.into_iter().chain(COMPLEX).chain(FLOAT8) {
        conform(&world, dtype, &counts(|_| 4), Tensor::shallow_clone)?;
        conform(&world, dtype, &counts(|i| [5, 0, 3][i % 3]), strided)?;
    }
    conform(&world, Float, &counts(|_| 0), Tensor::shallow_clone)?;
    conform(&world, Int16, &counts(|i| if i == 1 { 9 } else { 0 }), Tensor::shallow_clone)?;
    // These take several steps in shared memory, and c10d's paths for large tensors.
    conform(&world, Float, &counts(|i| [70_001, 40_003, 0][i % 3]), Tensor::shallow_clone)?;
    conform(&world, BFloat16, &counts(|i| 50_001 + i), strided)?;
    numerics(group, world.device())?;
    unusual_tensors(group, world.device())
}

#[test]
fn threads_conform() {
    for ranks in [1, 2, 3, 5] {
        simulate(ranks, conformance).unwrap();
    }
}

#[test]
fn processes_conform_on_shared_memory() {
    launch(3, conformance).unwrap();
}

#[test]
fn processes_conform_on_gloo() {
    c10d().launch(3, conformance).unwrap();
}

#[test]
fn processes_conform_on_gloo_in_check_mode() {
    c10d().check(true).launch(2, conformance).unwrap();
}

/// On NCCL with several GPUs, through the host with one, and on the CPU with none.
#[test]
fn processes_conform_on_this_machines_devices() {
    let gpus = Cuda::device_count() as usize;
    Launcher::new().cuda(gpus > 0).share_gpu(gpus == 1).launch(gpus.clamp(2, 3), conformance).unwrap();
}

#[test]
fn bad_arguments_are_refused_and_the_job_goes_on() {
    simulate(2, |world| {
        let (group, t) = (world.group(), values(world.rank(), 4, ComplexFloat));
        assert!(
            group
                .all_reduce(INTERNAL, &t, Reduce::Max)
                .unwrap_err()
                .to_string()
                .contains("Max is not defined for Complex")
        );
        assert!(
            group.all_gather(INTERNAL, &t, &[3, 3]).unwrap_err().to_string().contains("parts of [3, 3] do not fit")
        );
        assert!(group.broadcast(INTERNAL, &t, 2).unwrap_err().to_string().contains("no member 2"));
        let error = group.check_equal("", &t, "the bias").unwrap_err().to_string();
        assert!(error.starts_with("rank 1 holds other values than rank 0 in the bias"), "{error}");
        Ok(group.barrier(INTERNAL)?)
    })
    .unwrap();
}

#[test]
fn different_variable_names_show_both_on_each_back_end() {
    for launcher in [Launcher::new(), c10d().check(true)] {
        let job = launcher.launch(2, |world| {
            let name = ["up.weight", "down.weight"][world.rank()];
            let label = Label { name: Name::variable(name), ..INTERNAL.clone() };
            Ok(world.group().broadcast(&label, &values(0, 4, Float), 0)?)
        });
        let error = job.unwrap_err().to_string();
        assert!(error.contains("variable \"up.weight\"") && error.contains("variable \"down.weight\""), "{error}");
    }
}

#[test]
fn all_to_all_counts_that_do_not_match_show_both_on_each_back_end() {
    for launcher in [Launcher::new(), c10d().check(true)] {
        let job = launcher.launch(2, |world| {
            let _ = world.group().all_to_all(INTERNAL, &values(0, 4, Float), &[2, 2], &[2 + world.rank(), 2])?;
            Ok(())
        });
        let error = job.unwrap_err().to_string();
        assert!(error.contains("with 2 elements for rank 1") && error.contains("expecting 3 elements"), "{error}");
    }
}

/// The memory of this process that is not backed by a file, in KiB.
fn resident() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let ours = status.lines().filter(|line| line.starts_with("RssAnon") || line.starts_with("RssShmem"));
    ours.map(|line| line.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap()).sum()
}

#[test]
fn a_hundred_thousand_mixed_collectives_on_eight_ranks_are_right_in_flat_memory() {
    launch(8, |world| {
        let mesh = world.mesh(&[("a", 2), ("b", 4)])?;
        let (mut random, mut early) = (fastrand::Rng::with_seed(7), 0);
        for step in 0..100_000 {
            let group = [world.group(), mesh.group(0), mesh.group(1)][random.usize(..3)];
            let (n, me) = (group.size(), group.index);
            let len = if step % 2_000 < 2 { 10_000 } else { random.usize(..4) };
            let value = |member: usize, i: usize| (step * 8 + member + 3 * i) as i64;
            let sum = |i| (0..n).map(|member| value(member, i)).sum::<i64>();
            let t = Tensor::from_slice(&(0..len * n).map(|i| value(me, i)).collect::<Vec<_>>());
            let (counts, mine) = (vec![len; n], me * len..(me + 1) * len);
            let from_all =
                |range: std::ops::Range<usize>| (0..n).flat_map(move |j| range.clone().map(move |i| value(j, i)));
            let (got, expected): (Tensor, Vec<i64>) = match random.usize(..6) {
                0 => (group.all_reduce(INTERNAL, &t, Reduce::Sum).map(|()| t)?, (0..len * n).map(sum).collect()),
                1 => (group.all_gather(INTERNAL, &t.narrow(0, 0, len as i64), &counts)?, from_all(0..len).collect()),
                2 => (group.reduce_scatter(INTERNAL, &t, &counts, Reduce::Sum)?, mine.map(sum).collect()),
                3 => (group.all_to_all(INTERNAL, &t, &counts, &counts)?, from_all(mine).collect()),
                4 => (
                    group.broadcast(INTERNAL, &t, step % n).map(|()| t)?,
                    (0..len * n).map(|i| value(step % n, i)).collect(),
                ),
                _ => (group.barrier(INTERNAL).map(|()| t)?, (0..len * n).map(|i| value(me, i)).collect()),
            };
            ensure!(Vec::<i64>::try_from(got)? == expected, "step {step} is wrong");
            if step == 50_000 {
                early = resident();
            }
        }
        // A leak of one tensor per collective would take ten megabytes. Rank 0 shares its process with the other tests.
        ensure!(world.rank() == 0 || resident() < early + 3_072, "memory grew from {early} to {} KiB", resident());
        Ok(())
    })
    .unwrap();
}
