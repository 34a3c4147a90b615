//! All that a seed decides.

use std::fmt;

use fastrand::Rng;
use tch::Kind;

use super::habits::Habit;
use super::model::Architecture;
use super::parallelism::Parallelism;

#[derive(Clone, Copy, Debug)]
pub enum Update {
    Sgd,
    Momentum,
    TchAdamW,
    /// The crate's AdamW, which one device's program replaces by tch's.
    ShardedAdamW,
}

#[derive(Clone)]
pub struct Program<'a> {
    pub seed: u64,
    pub model: Architecture,
    pub parallelism: Parallelism,
    pub update: Update,
    /// The rows of each micro-batch of a step.
    pub rows: Vec<i64>,
    pub habits: Vec<&'a Habit>,
    /// Picks among a habit's variants.
    pub variant: usize,
}

impl<'a> Program<'a> {
    /// The seeds take the `habits` in turn, and each adds up to three of the `others` that suit its program.
    pub fn draw(seed: u64, habits: &'a [Habit], others: &'a [Habit]) -> Self {
        let (mut rng, first) = (Rng::with_seed(seed), &habits[seed as usize % habits.len()]);
        let mut candidates = (0..100_000).map(|_| Self::without_habits(seed, &mut rng));
        let mut program = candidates.find(|it| first.suits(it)).expect("some program suits each habit");
        program.habits.push(first);
        for _ in 0..rng.usize(..4) {
            let is_new = |habit: &Habit| program.habits.iter().all(|it| it.name != habit.name);
            let suitable = Vec::from_iter(others.iter().filter(|it| is_new(it) && it.suits(&program)));
            program.habits.extend(rng.choice(suitable));
        }
        rng.shuffle(&mut program.habits);
        program
    }

    fn without_habits(seed: u64, rng: &mut Rng) -> Self {
        let model = Architecture::draw(rng);
        let parallelism = Parallelism::draw(rng, &model);
        let update = rng.choice([Update::Sgd, Update::Momentum, Update::TchAdamW, Update::ShardedAdamW]).unwrap();
        let count = if parallelism.pipeline { rng.usize(1..=4) } else { rng.usize(1..=2) };
        // As at the end of a data set, the last micro-batch may be smaller.
        let mut rows = vec![if model.is_long() { rng.i64(15..=17) } else { rng.i64(1..=5) }; count];
        rows[count - 1] -= i64::from(rows[0] > 1 && rng.usize(..3) == 0);
        Self { seed, model, parallelism, update, rows, habits: vec![], variant: rng.usize(..5040) }
    }

    /// Relative to 1 plus a tensor's largest value. Only the order of sums, and the last bits of inputs, may differ.
    pub fn tolerance(&self) -> f64 {
        if self.model.kind == Kind::Double { 1e-10 } else { 1e-4 }
    }

    pub fn habit_names(&self) -> String {
        Vec::from_iter(self.habits.iter().map(|it| it.name.as_str())).join(",")
    }
}

impl fmt::Display for Program<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        writeln!(f, "seed: {}\nmodel: {:?}\n{}", self.seed, self.model, self.parallelism)?;
        writeln!(f, "loop: {:?} after micro-batches of {:?} rows", self.update, self.rows)?;
        write!(f, "habits: {} (variant {})", self.habit_names(), self.variant)
    }
}
