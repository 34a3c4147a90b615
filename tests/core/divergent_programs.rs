//! Random programs in which one rank differs on purpose. Each rank also runs its own program on plain tensors, and must
//! read those values or get an error. Differences that do no harm must raise none.
//!
//! `PROGRAMS=10000 cargo test --test core divergent` runs more of them, and `SEED` says where to begin.

use anyhow::Result;
use fastrand::Rng;
use parking_lot::Mutex;
use tch::{Kind, Tensor};
use tch_dtensor::{DTensor, Mesh, Placement, simulate};

use crate::programs::{MESHES, SHAPES, placements, seeds, step};
use crate::support::{AXES, R, flat, place, tensor, values};

#[derive(Clone, Copy, Debug)]
enum Difference {
    Order,
    Number,
    Input,
    Draw,
    // These are harmless.
    Alone,
    OrderOfUpdates,
    OrderOfTerms,
    LastBit,
}

/// A DTensor and its plain twin.
type Twins = [Tensor; 2];

struct Program<'a> {
    rng: Rng,
    mesh: &'a Mesh,
    axes: &'static [usize],
    /// Whether this is the rank that differs.
    odd: bool,
    pool: Vec<Twins>,
    log: String,
}

impl Program<'_> {
    fn leaf(&mut self, shape: &[i64], pending: bool) -> Twins {
        let settled = |it| if matches!(it, Placement::Partial(_)) && !pending { R } else { it };
        let layout: Vec<_> = placements(&mut self.rng, shape, self.axes).into_iter().map(settled).collect();
        let full = values(shape, self.rng.u64(..));
        [place(&full, self.mesh, &layout), full.copy()]
    }

    fn recent(&mut self) -> usize {
        self.pool.len() - 1 - self.rng.usize(..self.pool.len().min(4))
    }

    /// `None` if one device refuses the step too.
    fn step(&mut self, a: usize, fork: u64) -> Result<Option<Twins>> {
        let fitting = (0..self.pool.len()).filter(|&b| self.pool[a][1].size().ends_with(&self.pool[b][1].size()));
        let b = Rng::with_seed(!fork).choice(fitting.collect::<Vec<_>>()).unwrap();
        let operands = format!("{a}: {}, {b}: {}", self.pool[a][0].describe(), self.pool[b][0].describe());
        let [(name, ours), (_, plain)] =
            [0, 1].map(|twin| step(&mut Rng::with_seed(fork), &self.pool[a][twin], &self.pool[b][twin], self.axes));
        self.log += &format!("\n{name} with {operands}");
        Ok(if let Ok(plain) = plain { Some([ours?, plain]) } else { None })
    }

    fn steps(&mut self, most: usize) -> Result<()> {
        for _ in 0..self.rng.usize(..=most) {
            let (a, fork) = (self.recent(), self.rng.u64(..));
            let made = self.step(a, fork)?;
            self.pool.extend(made);
        }
        Ok(())
    }

    /// Calls `f` with 0 and 1, the other way round on the odd rank, and keeps the results in that one order.
    fn in_own_order(&mut self, mut f: impl FnMut(&mut Self, usize) -> Result<Option<Twins>>) -> Result<()> {
        let mut made = [None, None];
        for index in if self.odd { [1, 0] } else { [0, 1] } {
            made[index] = f(self, index)?;
        }
        self.pool.extend(made.into_iter().flatten());
        Ok(())
    }

    fn map(&mut self, a: usize, f: impl Fn(&Tensor) -> Result<Tensor, tch::TchError>) -> Result<()> {
        let [ours, plain] = self.pool[a].each_ref().map(f);
        self.pool.push([ours?, plain?]);
        Ok(())
    }

    /// `draws` are the first two draws of a job for the first leaf's shape.
    fn differ(&mut self, difference: Difference, draws: &[Vec<f64>]) -> Result<()> {
        let (a, fork, odd, shape) = (self.recent(), self.rng.u64(..), self.odd, self.pool[0][1].size());
        let input = values(&self.pool[a][1].size(), fork);
        self.log += &format!("\n{difference:?} at {a}");
        match difference {
            Difference::Order => {
                let both = [a, self.rng.usize(..self.pool.len())];
                self.in_own_order(|it, index| it.step(both[index], fork))
            }
            Difference::Number if fork % 2 == 0 => self.map(a, |it| it.f_mul_scalar(if odd { 1.01 } else { 1.0 })),
            Difference::Number => self.map(a, |it| it.f_roll(i64::from(odd), &[][..] as &[i64])),
            Difference::Input => {
                let mut input = input.reshape([-1]);
                if odd && input.numel() > 0 {
                    input = input.index_fill(0, &Tensor::from((fork % input.numel() as u64) as i64), 3);
                }
                self.map(a, |it| it.f_add(&input.f_view_as(it)?))
            }
            Difference::Draw => {
                let (both, mut draws) = ([(); 2].map(|()| self.leaf(&shape, true)), draws.iter());
                let draw = |index: usize| Ok(both[index][0].shallow_clone().f_normal_(0., 1.)?);
                let mut next = || tensor(draws.next().unwrap(), &shape);
                self.in_own_order(|_, index| draw(index).map(|ours| Some([ours, next()])))
            }
            Difference::Alone => {
                let whole = place(&input, self.mesh, &vec![R; self.axes.len()]);
                drop(odd.then(|| flat(&(&whole * 0.25 + values(&input.size(), !fork)).tanh().sum(None))));
                self.map(a, |it| it.f_add(if it.placements().is_some() { &whole } else { &input }))
            }
            Difference::OrderOfUpdates => {
                let both = [(); 2].map(|()| self.leaf(&shape, false));
                let update = |index: usize, it: &Tensor| it.shallow_clone().g_mul_scalar_(index as f64 + 0.5).tanh_();
                self.in_own_order(|_, index| Ok(Some(both[index].each_ref().map(|it| update(index, it)))))
            }
            Difference::OrderOfTerms => {
                let (like, mut scales) = (self.leaf(&shape, false), [0.5, 2.0, -3.0]);
                scales.rotate_left(odd.into());
                let sum =
                    |it: &Tensor| scales.map(|scale| (it * scale).sin()).into_iter().reduce(|a, b| a + b).unwrap();
                self.pool.push(like.each_ref().map(sum));
                Ok(())
            }
            Difference::LastBit => {
                let input = if odd { input.nextafter(&(&input * 2)) } else { input };
                self.map(a, |it| it.f_add(&input))
            }
        }
    }

    /// Says what is wrong with the first value that differs from its twin's.
    fn run(&mut self, difference: Difference, shape: &[i64], draws: &[Vec<f64>]) -> Result<Option<String>> {
        self.pool = vec![self.leaf(shape, true), self.leaf(shape, true)];
        self.steps(3)?;
        self.differ(difference, draws)?;
        self.steps(6)?;
        self.rng.shuffle(&mut self.pool);
        for [ours, plain] in &self.pool {
            let (layout, [ours, plain]) =
                (ours.describe(), [&ours.full_tensor()?, plain].map(|it| it.to_kind(Kind::Double)));
            if ours.size() != plain.size() || !ours.allclose(&plain, 1e-9, 1e-9, true) {
                return Ok(Some(format!("{}\n{layout} is {:?}, not {:?}", self.log, flat(&ours), flat(&plain))));
            }
        }
        Ok(None)
    }
}

/// Panics if any rank reads a wrong value. Returns the job's error, with the steps that led to it.
fn run(seed: u64, differences: [Difference; 4]) -> Option<String> {
    let mut rng = Rng::with_seed(seed);
    let (sizes, shape) = (rng.choice(MESHES).unwrap(), rng.choice(SHAPES).unwrap());
    let (ranks, difference) = (sizes.iter().product(), differences[seed as usize % 4]);
    let (odd, fork, wrong, log) = (rng.usize(..ranks), rng.u64(..), Mutex::new(None), Mutex::new(String::new()));
    let draws = simulate(1, |world| {
        world.manual_seed(seed);
        let mut zeros = values(shape, 0).distribute(&world.mesh(&[("a", 1)])?, &[R])?;
        Ok([(); 2].map(|()| flat(&zeros.normal_(0., 1.))))
    });
    let draws = draws.unwrap().remove(0);
    let job = simulate(ranks, |world| {
        world.manual_seed(seed);
        let mesh = &world.mesh(&Vec::from_iter(AXES.into_iter().zip(sizes.iter().copied())))?;
        let (rng, axes, odd) = (Rng::with_seed(fork), sizes, world.rank() == odd);
        let mut program = Program { rng, mesh, axes, odd, pool: Vec::new(), log: format!("seed {seed} on {sizes:?}") };
        let outcome = program.run(difference, shape, &draws);
        *log.lock() = program.log;
        outcome.map(|found| drop(found.map(|found| wrong.lock().replace(found))))
    });
    assert_eq!(wrong.into_inner(), None);
    job.err().map(|error| format!("{}\n{error}", log.lock()))
}

#[test]
fn ranks_that_differ_get_one_devices_values_or_an_error() {
    use Difference::*;
    let errors: Vec<String> = seeds(240).filter_map(|seed| run(seed, [Order, Number, Input, Draw])).collect();
    println!("{} of {} programs ended in an error", errors.len(), seeds(240).count());
    assert!(errors.len() > seeds(240).count() / 3, "too few programs diverge to prove anything");
    for error in errors {
        assert!(["must", "returned early"].iter().any(|part| error.contains(part)), "no remedy in {error}");
    }
}

#[test]
fn ranks_that_differ_harmlessly_get_no_error() {
    use Difference::*;
    seeds(240).for_each(|seed| assert_eq!(run(seed, [Alone, OrderOfUpdates, OrderOfTerms, LastBit]), None));
}
