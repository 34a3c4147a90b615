//! Random training loops against plain tch. Each mixes a model, a mesh with its plans, and some habits of the loop.
//!
//! | Variable | Effect |
//! |---|---|
//! | `PROGRAMS=2000` | runs that many programs |
//! | `SEED=17` | says where to begin; with `PROGRAMS=1` and the same `HABITS`, it repeats one program |
//! | `HABITS=a,b` | draws only these habits; `HABITS=-a,-b` draws all others |
//! | `KINDS=pipeline,interleaved` | skips the programs that lack one of these [kinds](parallelism::KINDS) of parallelism |
//!
//! To add a habit, see [`habits`].

mod habits;
mod model;
mod outcomes;
mod parallelism;
mod program;
mod runner;
mod training;

use self::outcomes::Outcome;

#[test]
fn random_training_loops_give_one_devices_numbers() {
    runner::check(habits::chosen(|it| matches!(it.outcome(), Outcome::Numbers)), 72);
}

#[test]
fn random_training_loops_with_a_mistake_get_those_numbers_or_an_error_that_names_it() {
    runner::check(habits::chosen(|it| !matches!(it.outcome(), Outcome::Numbers)), 16);
}
