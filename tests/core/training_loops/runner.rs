//! Runs programs, judges how they end, and reports those that fail.

use std::collections::{BTreeMap, BTreeSet};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use tch_dtensor::Launcher;

use super::habits::{self, Habit};
use super::outcomes::Outcome;
use super::parallelism::{KINDS, Parallelism};
use super::program::Program;
use super::training::{Numbers, train};
use crate::programs::seeds;

/// A name that begins so is kept by rank 0 alone.
pub const ALONE: &str = "rank 0's";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Ending {
    SameNumbers,
    AcceptedError,
    Failure,
}

/// Runs `count` programs, unless the environment asks for another number. Each has one of the `habits`.
pub fn check(habits: Vec<Habit>, count: u64) {
    if habits.is_empty() {
        return;
    }
    // The tensors are too small to share out, and on a busy machine the pool's threads would spin for most of the run.
    tch::set_num_threads(1);
    // One accepted error per program at most, so that no error passes for another habit's.
    // A program that draws is compared with a job of one rank, which could end in that error too.
    let may_fail = habits.iter().any(|it| !matches!(it.outcome(), Outcome::Numbers));
    let mut others = habits::chosen(|it| matches!(it.outcome(), Outcome::Numbers));
    others.retain(|it| !(may_fail && it.draws));
    let (mut failures, mut kinds) = (vec![], BTreeSet::new());
    let mut endings = BTreeMap::<String, BTreeMap<Ending, usize>>::new();
    let mut totals = BTreeMap::<Ending, usize>::new();
    for seed in seeds(count) {
        let mut program = Program::draw(seed, &habits, &others);
        kinds.extend(program.parallelism.kinds.clone());
        if std::env::var("KINDS").is_ok_and(|wanted| !wanted.split(',').all(|it| program.parallelism.uses(it))) {
            continue;
        }
        let ending = judge(&program).unwrap_or_else(|problem| {
            let problem = drop_needless_habits(&mut program, problem);
            println!("{program}\nfailed: {problem}\n");
            let line: String = problem.replace('\n', " ").chars().take(200).collect();
            failures.push(format!("seed {seed} with {}: {line}", program.habit_names()));
            Ending::Failure
        });
        *totals.entry(ending).or_default() += 1;
        for habit in &program.habits {
            *endings.entry(habit.name.clone()).or_default().entry(ending).or_default() += 1;
        }
    }
    endings.iter().for_each(|(habit, counts)| println!("{habit}: {counts:?}"));
    println!("all programs: {totals:?}");
    assert!(failures.is_empty(), "{} programs failed:\n{}", failures.len(), failures.join("\n"));
    if seeds(count).count() >= 500 && ["HABITS", "KINDS"].iter().all(|it| std::env::var(it).is_err()) {
        assert_eq!(kinds, BTreeSet::from(KINDS), "some kind of parallelism was never drawn");
        habits.iter().for_each(|it| assert!(endings.contains_key(&it.name), "{} was never drawn", it.name));
    }
}

/// Leaves the habits without which the program would pass, and returns how it fails with those.
fn drop_needless_habits(program: &mut Program, mut problem: String) -> String {
    for at in (0..program.habits.len()).rev() {
        let mut smaller = program.clone();
        let is_the_mistake = matches!(smaller.habits.remove(at).outcome(), Outcome::Error(_));
        if !is_the_mistake && let Err(other) = judge(&smaller) {
            (*program, problem) = (smaller, other);
        }
    }
    problem
}

fn judge(program: &Program) -> Result<Ending, String> {
    let mut outcomes = program.habits.iter().map(|it| it.outcome());
    let outcome = outcomes.find(|it| !matches!(it, Outcome::Numbers)).unwrap_or(Outcome::Numbers);
    // First, so that a program which is wrong on one device too is not laid to the crate.
    let expected = if matches!(outcome, Outcome::Error(_)) { vec![] } else { reference(program)? };
    match (on_ranks(program), outcome) {
        (Err(error), _) if outcome.accepts(&error) => Ok(Ending::AcceptedError),
        (Err(error), _) => Err(format!("{error}\nThe right outcome is {outcome:?}")),
        (Ok(_), Outcome::Error(_)) => Err(format!("no error, but the right outcome is {outcome:?}")),
        (Ok(ranks), _) => {
            for (rank, numbers) in ranks.iter().enumerate() {
                let expected = expected.iter().filter(|(name, _)| rank == 0 || !name.starts_with(ALONE));
                compare(numbers, &expected.cloned().collect(), program.tolerance())
                    .map_err(|problem| format!("on rank {rank}, {problem}"))?;
            }
            Ok(Ending::SameNumbers)
        }
    }
}

fn on_ranks(program: &Program) -> Result<Vec<Numbers>, String> {
    let folder = tempfile::tempdir().unwrap();
    let mut launcher = Launcher::new();
    if std::env::var("TCH_DTENSOR_TIMEOUT").is_err() {
        launcher = launcher.timeout(Duration::from_secs(30));
    }
    let ranks = launcher.simulate(program.parallelism.ranks(), |world| Ok(train(program, Some(&world), folder.path())));
    ranks.map_err(|error| error.to_string())
}

/// The numbers of plain tch. A DTensor's random values are not tch's, so a program that draws is run on one rank.
fn reference(program: &Program) -> Result<Numbers, String> {
    if program.habits.iter().any(|it| it.draws) {
        let alone = Program { parallelism: Parallelism::one_rank(), ..program.clone() };
        return Ok(on_ranks(&alone).map_err(|error| format!("on one rank, {error}"))?.remove(0));
    }
    let folder = tempfile::tempdir().unwrap();
    catch_unwind(AssertUnwindSafe(|| train(program, None, folder.path())))
        .map_err(|_| "plain tch panics, so the test is at fault".into())
}

fn compare(ours: &Numbers, expected: &Numbers, tolerance: f64) -> Result<(), String> {
    for ((our_name, ours), (name, expected)) in ours.iter().zip(expected) {
        if our_name != name {
            return Err(format!("the program kept {our_name}, not {name}"));
        }
        let shapes = [ours, expected].map(|it| it.as_ref().map(|(shape, _)| shape));
        if shapes[0] != shapes[1] {
            return Err(format!("{name} has the shape {:?}, not {:?}", shapes[0], shapes[1]));
        }
        let (Some((_, ours)), Some((_, expected))) = (ours, expected) else { continue };
        let limit = tolerance * (1.0 + expected.iter().fold(0.0, |most, it| it.abs().max(most)));
        // A NaN or an infinity on either side is not near.
        let is_near = |at: &usize| (ours[*at] - expected[*at]).abs() < limit;
        if let Some(at) = (0..ours.len()).find(|at| !is_near(at)) {
            return Err(format!("{name} has {} at {at}, not {}", ours[at], expected[at]));
        }
    }
    if ours.len() != expected.len() {
        return Err(format!("the program kept {} tensors, not {}", ours.len(), expected.len()));
    }
    Ok(())
}
