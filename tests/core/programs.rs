//! Random short programs of ops, views, writes and redistributions, against plain tch.
//!
//! `PROGRAMS=100000 scripts/test --all --test core programs` runs more of them, and `SEED` says where to begin.

use std::panic::{AssertUnwindSafe, catch_unwind};

use fastrand::Rng;
use tch::{Kind, TchError, Tensor};
use tch_dtensor::{DTensor, Mesh, Placement, Reduce};

use crate::support::{P, R, assert_same, on_mesh, place, values};

pub const MESHES: [&[usize]; 6] = [&[2], &[3], &[2, 2], &[1, 2], &[3, 2], &[2, 1, 2]];
pub const SHAPES: [&[i64]; 7] = [&[4, 6], &[6, 4], &[3, 3], &[2, 3, 4], &[1, 6], &[12], &[2, 1, 5]];

pub fn placements(rng: &mut Rng, shape: &[i64], axes: &[usize]) -> Vec<Placement> {
    let one = |&ranks: &usize| {
        let dim = rng.usize(..shape.len().max(1));
        let size = shape.get(dim).copied().unwrap_or(0);
        let outer = if size > 0 { divisor(rng, size) } else { 1 };
        match rng.usize(..12) {
            10 | 11 => Placement::At(rng.usize(..ranks)),
            0 | 1 => P,
            2 => Placement::Partial(Reduce::Max),
            3 | 4 if size > 0 => Placement::Blocks { dim: dim as i64, outer, extent: divisor(rng, size / outer) },
            5..=8 if !shape.is_empty() => Placement::Shard(dim as i64),
            _ => R,
        }
    };
    axes.iter().map(one).collect()
}

fn divisor(rng: &mut Rng, n: i64) -> i64 {
    rng.choice((1..=n.max(1)).filter(|d| n % d == 0).collect::<Vec<_>>()).unwrap()
}

/// One step on `a`, and perhaps on `b`. It draws the same numbers for a DTensor as for its plain twin.
pub fn step(rng: &mut Rng, a: &Tensor, b: &Tensor, axes: &[usize]) -> (&'static str, Result<Tensor, TchError>) {
    let (shape, ndim) = (a.size(), a.dim() as i64);
    let (dim, other) = (rng.i64(0..ndim.max(1)), rng.i64(0..ndim.max(1)));
    let size = shape.get(dim as usize).copied().unwrap_or(1);
    let start = rng.i64(0..size.max(1));
    let (length, flag, piece) = (rng.i64(0..=size - start), rng.bool(), divisor(rng, a.numel() as i64));
    let index = Tensor::from_slice(&[start, size - 1, 0]);
    let (mut target, layout) = (a.shallow_clone(), placements(rng, &shape, axes));
    // Partly overlapping operands of a write are an error or undefined on one device.
    let source = || b.f_mul_scalar(1);
    macro_rules! one_of {
        ($($op:expr),* $(,)?) => {{
            let ops: &mut [(&str, &mut dyn FnMut() -> Result<Tensor, TchError>)] = &mut [$((stringify!($op), &mut || $op)),*];
            let (name, op) = &mut ops[rng.usize(..ops.len())];
            // tch panics in place of returning the error of an op that takes a scalar.
            (*name, catch_unwind(AssertUnwindSafe(op)).unwrap_or_else(|_| Err(TchError::Torch("a panic".into()))))
        }};
    }
    let t = || a.shallow_clone();
    one_of![
        a.f_add(b),
        a.f_sub(&b.f_mul_scalar(2)?),
        a.f_mul(b),
        a.f_add_scalar(1),
        a.f_div_scalar(4),
        a.f_neg(),
        a.f_clamp(-1, 1),
        a.f_where_self(&a.f_gt(0.3)?, b),
        a.f_matmul(&b.f_transpose(0, -1)?),
        a.f_transpose(0, -1)?.f_matmul(b),
        a.f_sum_dim_intlist(dim, flag, None),
        a.f_sum(None),
        a.f_mean_dim(dim, flag, None),
        a.f_amax(dim, flag),
        a.f_logsumexp(dim, flag),
        a.f_cumsum(dim, None),
        a.f_softmax(dim, None),
        a.f_log_softmax(dim, None),
        a.f_flip(dim),
        a.f_tril(start - 1),
        a.f_index_select(dim, &index),
        a.f_index_fill(dim, &index, 2),
        a.f_repeat([vec![1; a.dim().saturating_sub(1)], vec![2]].concat()),
        a.f_unsqueeze(0)?.f_renorm(2, dim, 1000),
        Tensor::f_cat(&[a, b], dim),
        Tensor::f_stack(&[a, b], dim),
        a.f_contiguous(),
        a.f_zeros_like(),
        a.f_transpose(dim, other),
        a.f_view([piece, -1]),
        a.f_reshape([-1, piece]),
        a.f_flatten(dim.min(other), dim.max(other)),
        a.f_unflatten(dim, [-1, 2 - size % 2]),
        a.f_narrow(dim, start, length),
        a.f_slice(dim, start, None, 2),
        a.f_select(dim, start),
        a.f_chunk(2, dim).map(|mut parts| parts.pop().unwrap()),
        a.f_unsqueeze(dim),
        a.f_squeeze(),
        a.f_unsqueeze(0)?.f_expand([&[2], &shape[..]].concat(), false),
        a.f_diagonal(0, dim, dim - 1),
        a.f_detach(),
        target.f_add_(&source()?),
        t().f_mul_scalar_(-2),
        t().f_add_scalar_(1),
        t().f_clamp_min_(0.3),
        t().f_zero_(),
        t().f_copy_(&source()?).map(|()| t()),
        t().f_masked_fill_(&b.f_lt(0.3)?, 1),
        t().f_index_fill_(dim, &index, -1),
        t().f_cumsum_(dim, None),
        t().f_transpose_(dim, other),
        redistributed(a, &layout),
        redistributed(a, &layout),
        redistributed(a, &layout),
        a.full_tensor().map(|full| full * 1).map_err(|error| TchError::Torch(error.to_string())),
    ]
}

/// A copy either way, so that both twins alias alike.
fn redistributed(tensor: &Tensor, layout: &[Placement]) -> Result<Tensor, TchError> {
    let copy = tensor.f_mul_scalar(1)?;
    if tensor.placements().is_none() {
        Ok(copy)
    } else {
        copy.redistribute(layout).map_err(|error| TchError::Torch(error.to_string()))
    }
}

fn run(seed: u64, mesh: &Mesh, axes: &[usize]) {
    let mut rng = Rng::with_seed(seed);
    let (shape, differentiable) = (SHAPES[rng.usize(..SHAPES.len())], rng.bool());
    let mut log = format!("seed {seed}");
    let leaf = |index| {
        let (full, layout) = (values(shape, seed + index), placements(&mut rng, shape, axes));
        [place(&full, mesh, &layout), full.copy()].map(|leaf| leaf.set_requires_grad(differentiable))
    };
    let leaves: Vec<[Tensor; 2]> = (0..2).map(leaf).collect();
    let mut pool: Vec<[Tensor; 2]> = leaves.iter().map(|twins| twins.each_ref().map(|leaf| leaf.copy())).collect();
    for _ in 0..rng.usize(3..12) {
        let (a, fork, any) = (pool.len() - 1 - rng.usize(..pool.len().min(4)), rng.u64(..), rng.usize(..8) == 0);
        // Mostly an operand that fits, because tch takes milliseconds to word an error.
        let fitting = (0..pool.len()).filter(|&b| any || pool[a][1].size().ends_with(&pool[b][1].size()));
        let b = rng.choice(fitting.collect::<Vec<_>>()).unwrap();
        let operands = format!("a = {a}: {}, b = {b}: {}", pool[a][0].describe(), pool[b][0].describe());
        let [(name, ours), (_, plain)] =
            [0, 1].map(|twin| step(&mut Rng::with_seed(fork), &pool[a][twin], &pool[b][twin], axes));
        log += &format!("\n{}: {name} with {operands}", pool.len());
        match (ours, plain) {
            (Ok(ours), Ok(plain)) => {
                let telling = |it: &Tensor| {
                    it.stride()
                        .into_iter()
                        .zip(it.size())
                        .filter(|(_, size)| *size > 1 && it.numel() > 0)
                        .collect::<Vec<_>>()
                };
                assert_eq!(telling(&ours), telling(&plain), "strides at {log}");
                pool.push([ours, plain]);
            }
            (Err(_), Err(_)) => log += " failed",
            (ours, plain) => panic!("{log}\ngave {:?} for {:?}", ours.map(drop), plain.map(drop)),
        }
    }
    for (index, [ours, plain]) in pool.iter().enumerate() {
        tch::no_grad(|| assert_same(ours, plain, &format!("{log}\ntensor {index}")));
    }
    if differentiable {
        // Autograd refuses a piece of a split whose base has been written.
        pool.retain(|[_, plain]| plain.f_neg().is_ok());
        let term = |(index, it): (u64, &Tensor)| (it * values(&it.size(), index)).sum(Kind::Double);
        let loss =
            |twin: usize| (0..).zip(pool.iter().map(|twins| &twins[twin])).map(term).reduce(|a, b| a + b).unwrap();
        let [ours, plain] = [0, 1].map(|twin| loss(twin).f_backward());
        // Another stage has saved its own copy, which a later write does not spoil.
        let had_a_copy =
            log.contains(" At(") && plain.as_ref().is_err_and(|it| it.to_string().contains("modified by an inplace"));
        assert!(ours.is_ok() == plain.is_ok() || had_a_copy, "{log}\nbackward gave {ours:?} for {plain:?}");
        leaves
            .iter()
            .filter(|_| plain.is_ok())
            .for_each(|[ours, plain]| assert_same(&ours.grad(), &plain.grad(), &format!("{log}\na gradient")));
    }
}

/// The seeds that the environment asks for, or `count` of them.
pub fn seeds(count: u64) -> std::ops::Range<u64> {
    let number = |name, default| std::env::var(name).map_or(default, |text| text.parse::<u64>().unwrap());
    number("SEED", 0)..number("SEED", 0) + number("PROGRAMS", count)
}

#[test]
#[ignore = "slow tier: scripts/test --all"]
fn random_programs_give_one_devices_values_strides_errors_and_gradients() {
    for (index, sizes) in (0..).zip(MESHES) {
        on_mesh(sizes, |mesh| seeds(1200).filter(|seed| seed % 6 == index).for_each(|seed| run(seed, mesh, sizes)));
    }
}
